"""What each of one plan's simulated runs holds, has done and has spent."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.policy.mode_costs import Mode
from cumulon.optimizer.simulation.outcomes import Outcomes, mean_price
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.optimizer.usage import Bill, NodeTime, Usage, make_bill
from cumulon.plans.disks import GB
from cumulon.tiles.grid import Floats, Mask

Surcharge = Callable[[Floats, bool], Floats]
"""The hours billed beyond those used, for leases of each length that are reclaimed or released."""


class Runs:
    """It decides nothing. Arrays are by run, and `working` and `starting` count spot nodes."""

    def __init__(
        self,
        profile: WorkProfile,
        surcharge: Surcharge | None,
        slowdowns: Floats,
        at_launch: Floats,
    ) -> None:
        self._profile, self._slowdowns = profile, slowdowns
        self._surcharge, self._pools = surcharge, profile.pools
        self._speed_alone = profile.mode_costs.speeds[Mode.ALONE] / slowdowns
        self._steady_speeds = profile.speed(profile.speedup_shares, 0.0)
        count = len(slowdowns)
        self.left = np.full(count, profile.mode_costs.work_hours)
        self.working, self._hit_hours = at_launch.copy(), np.full(count, np.nan)
        # No more can be undone than the transient store has made. A first loss needs no bound.
        self._unsaved = np.where(at_launch > 0, np.inf, 0)
        self.starting, self._wait_hours, self._lease_hours, self._lease_price_hours = np.zeros(
            (4, count)
        )
        self._reserve_hours, self._reserve_bill = (
            np.zeros(count),
            np.zeros((len(Bill._fields), count)),
        )
        # The spot nodes' hours, and the same weighted by price: their ratio is the mean price.
        self._spot_hours, self._spot_price_hours = np.zeros((2, count))
        self._hours, self._hits, self._undone_hours, self._losses = np.zeros((4, count))
        self._traffic_cost = np.zeros(count)
        self.has_reserve, self.is_running = np.zeros(count, bool), np.ones(count, bool)

    def reclaim(self, at: Indices, kept: Floats, hours: float) -> None:
        self._hit_hours[at[self._hits[at] == 0]] = hours
        self._hits[at] += 1
        self._shrink(at, kept, reclaimed=True)

    def release_spot(self, at: Indices) -> None:
        if len(at):
            self._shrink(at, np.zeros(len(at)), reclaimed=False)

    def grow(self, at: Indices, nodes: Floats, asking_hours: Floats | float = 0) -> None:
        """To so many spot nodes."""
        self.starting[at] = nodes - self.working[at]
        self._wait_hours[at] = self._profile.mode_costs.changeover_hours + asking_hours

    def hold_reserve(self, at: Indices, is_wanted: Mask) -> None:
        self._release_reserve(at[self.has_reserve[at] & ~is_wanted])
        self.has_reserve[at] = is_wanted

    def wait_hours(self, at: Indices) -> Floats:
        """Until the reserve can work or, without one, the first spot nodes."""
        spot_wait_hours = self._wait_hours[at] * (self.working[at] == 0)
        return np.where(self.has_reserve[at], self._reserve_wait_hours(at), spot_wait_hours)

    def outcomes(self) -> Outcomes:
        """A run that the traces did not see to its end is finished by its primary nodes, or else
        by the reserve."""
        profile, workload, every = self._profile, self._profile.workload, np.arange(len(self.left))
        self.release_spot(every)
        if not workload.size.primary:
            self._finish_on_reserve()
        self._release_reserve(np.flatnonzero(self.has_reserve))
        hours = workload.delay_hours + self._hours + self.is_running * self.left * self._slowdowns
        was_hit = self._hits > 0
        spot_price = mean_price(self._spot_price_hours, self._spot_hours)
        spot_time = NodeTime(replace(self._pools.spot, count=1), self._spot_hours, spot_price)
        # The primary store still has the inputs after a loss; beside a bucket they are read again.
        redone = workload.uses_bucket * self._undone_hours / profile.mode_costs.work_hours
        bucket = workload.bucket_use(workload.synced([profile.syncs]), hours, redone, self._losses)
        reserve_bill = Bill(*self._reserve_bill)
        usage = workload.usage(hours, [spot_time], bucket)
        if self._traffic_cost.any():
            nbytes = self._traffic_cost / profile.prices.cross_zone_per_gb * GB
            usage = usage._replace(cross_zone_bytes=nbytes)
        bill = make_bill(usage, profile.prices).plus(reserve_bill)
        return Outcomes(
            cost=bill.total,
            bill=bill,
            hours=hours,
            was_hit=was_hit,
            hit_hours=np.where(was_hit, workload.delay_hours + self._hit_hours, hours),
            hits=self._hits,
            used_reserve=reserve_bill.on_demand > 0,
        )

    def _finish_on_reserve(self) -> None:
        working = self.left * self._slowdowns / self._profile.mode_costs.speeds[Mode.RESERVE]
        hours = self.is_running * (self._reserve_wait_hours(slice(None)) + working)
        self._hours += hours
        self._reserve_hours += hours
        self.has_reserve |= self.is_running
        self.is_running[:] = False

    def pay_for_start_up(self, price: Floats) -> None:
        hours = self._profile.workload.start_up_hours * (self.working > 0)
        self._spot_hours += self.working * hours
        self._spot_price_hours += self.working * hours * price
        self._lease_hours += hours
        self._lease_price_hours += hours * price

    def _reserve_wait_hours(self, at: Indices | slice) -> Floats:
        return np.maximum(self._profile.mode_costs.changeover_hours - self._reserve_hours[at], 0)

    def work(self, length: float, price: Floats, traffic_price: Floats | float) -> None:
        """For `length` hours, at these prices of one spot node."""
        held = self.working + self.starting
        speed = self._steady_speeds.take(self.working.astype(np.intp))
        unsteady = (((self.starting > 0) | self.has_reserve) & self.is_running).nonzero()[0]
        if len(unsteady):
            speed[unsteady] = self._unsteady_speeds(unsteady, length)
        speed /= self._slowdowns
        needed = self.left / np.maximum(speed, 1e-30)
        hours = np.minimum(needed, length) * self.is_running
        self.is_running &= needed > length
        self.left -= hours * speed
        self._unsaved += hours * np.maximum(speed - self._speed_alone, 0)
        self._hours += hours
        node_hours = held * hours
        self._spot_hours += node_hours
        self._spot_price_hours += node_hours * price
        if self._pools.primary.count and np.any(traffic_price):
            self._traffic_cost += node_hours * traffic_price
        if self._surcharge:
            leased_hours = hours * (held > 0)
            self._lease_hours += leased_hours
            self._lease_price_hours += leased_hours * price
        if len(unsteady):
            self._reserve_hours[unsteady] += hours[unsteady] * self.has_reserve[unsteady]
            self._wait_hours[unsteady] = wait = np.maximum(self._wait_hours[unsteady] - length, 0)
            joining = unsteady[wait == 0]
            self.working[joining], self.starting[joining] = held[joining], 0

    def _unsteady_speeds(self, at: Indices, length_hours: float) -> Floats:
        """Over a step, of runs that have the reserve or nodes that are still starting."""
        profile, working = self._profile, self.working[at].astype(np.intp)
        before = profile.speedup_shares[working]
        after = profile.speedup_shares[working + self.starting[at].astype(np.intp)]
        spot_ready = np.maximum(1 - self._wait_hours[at] / length_hours, 0)
        reserve_ready = np.maximum(1 - self._reserve_wait_hours(at) / length_hours, 0)
        return profile.speed(
            before + spot_ready * (after - before), reserve_ready * self.has_reserve[at]
        )

    def exposed(self, at: Indices) -> Floats:
        return np.minimum(self._profile.exposure(self.left[at]), self._unsaved[at])

    def _shrink(self, at: Indices, kept: Floats, reclaimed: bool) -> None:
        """Nodes that are still starting go first."""
        working, starting = self.working[at], self.starting[at]
        if self._surcharge:
            hours = self._lease_hours[at]
            extra = mean_price(self._lease_price_hours[at], hours) * self._surcharge(
                hours, reclaimed
            )
            self._spot_price_hours[at] += (working + starting - kept) * extra
            self._lease_hours[at] *= kept > 0
            self._lease_price_hours[at] *= kept > 0
        self.working[at] = np.minimum(working, kept)
        self.starting[at] = kept - self.working[at]
        self._lose_work(at, working - self.working[at], working + self._working_reserve(at))

    def _release_reserve(self, at: Indices) -> None:
        if len(at):
            reserve = self._working_reserve(at)
            self._lose_work(at, reserve, reserve + self.working[at])
            # Each lease is billed on its own, because the rule rounds each.
            lease = NodeTime(self._pools.reserve, self._reserve_hours[at])
            usage = Usage([lease], self._profile.workload.disk_gb)
            self._reserve_bill[:, at] += np.broadcast_arrays(
                *make_bill(usage, self._profile.prices)
            )
            self.has_reserve[at], self._reserve_hours[at] = False, 0

    def _working_reserve(self, at: Indices) -> Floats:
        is_ready = self._reserve_hours[at] > self._profile.mode_costs.changeover_hours
        return np.where(is_ready, float(self._profile.reserve), 0)

    def _lose_work(self, at: Indices, lost: Floats, nodes: Floats) -> None:
        is_loss = (lost > 0) & self.is_running[at]
        at, share = at[is_loss], lost[is_loss] / nodes[is_loss]
        exposed = self.exposed(at)
        undone = self._profile.undone_hours(share, exposed)
        self.left[at] = np.maximum(self.left[at] + undone, 0)
        self._unsaved[at] = np.maximum(exposed - undone, 0)
        self._undone_hours[at] += np.maximum(undone, 0)
        self._losses[at] += share
