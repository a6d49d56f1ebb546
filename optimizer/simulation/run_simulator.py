"""One plan's runs on many traces at once, step by step, as they follow their policy."""

from functools import partial
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.policy.provisioning import ClusterState, DesiredNodes, Policy
from cumulon.optimizer.policy.refusals import Refusals
from cumulon.optimizer.policy.zones import Stakes
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.runs import Runs, Surcharge
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.optimizer.simulation.zone_tracker import ZoneTracker
from cumulon.tiles.grid import Floats, Mask


class Step(NamedTuple):
    """The market in one interval, by trace."""

    hours: float
    length_hours: float
    offered: Floats
    """How many of the plan's spot nodes last through it."""
    price: Floats
    age_hours: Floats | None = None
    """Since nodes could be had, or could not. None if a run must ask to find out."""
    lasting: Floats | None = None
    """If some of those offered would have to come from other pools: the rest."""


class RunSimulator:
    """Without a policy, no node is ever added."""

    def __init__(
        self,
        profile: WorkProfile,
        policy: Policy | None,
        surcharge: Surcharge | None,
        slowdowns: Floats,
        at_launch: Floats,
        needs_all: bool = False,
        zones: ZoneTracker | None = None,
    ) -> None:
        """With `needs_all`, a run holds all its spot nodes or none. With `zones` it may move, and
        each step is of the zone that it is in."""
        self._profile, self._policy, self._zones = profile, policy, zones
        self._wanted = profile.pools.spot.count
        self._least_nodes = self._wanted if needs_all else 1
        at_launch = at_launch * (at_launch >= self._least_nodes)
        self._runs = Runs(profile, surcharge, slowdowns, at_launch)
        self._refusals = Refusals(len(slowdowns))
        self._asking_hours, self._seen_price = np.zeros((2, len(slowdowns)))

    def advance(self, step: Step) -> bool:
        """Returns whether any run goes on."""
        runs = self._runs
        if not step.hours:
            runs.pay_for_start_up(step.price)
        lasting = step.offered if step.lasting is None else step.lasting
        held = runs.working + runs.starting
        if len(hit := ((lasting < held) & runs.is_running).nonzero()[0]):
            held[hit] = lasting[hit]
            runs.reclaim(hit, held[hit], step.hours)
            if self._least_nodes > 1:
                held[hit] = 0
                runs.release_spot(hit)
        if policy := self._policy:
            if self._zones:
                self._move(self._zones, policy, step, held)
            self._follow(policy, step, held)
        runs.work(step.length_hours, step.price, self._traffic_prices)
        # The next step's own mean would tell a run where the price is going.
        self._seen_price = step.price
        return bool(runs.is_running.any())

    def outcomes(self) -> Outcomes:
        return self._runs.outcomes()

    @property
    def _traffic_prices(self) -> Floats | float:
        return self._zones.traffic_prices if self._zones else 0.0

    def _move(self, zones: ZoneTracker, policy: Policy, step: Step, held: Floats) -> None:
        """To better zones. It brings `step` and `held` up to date."""
        runs = self._runs
        is_settled = runs.is_running & (runs.working > 0) & (runs.starting == 0)
        may_gain = is_settled & ~runs.has_reserve & zones.may_gain(held, step.price)
        if len(at := may_gain.nonzero()[0]):
            at = zones.move(at, held[at], self._stakes(policy, step, at))
            runs.release_spot(at)
            step.offered[at], _, step.price[at] = zones.here(at)
            held[at] = step.offered[at]
            runs.grow(at, held[at])

    def _follow(self, policy: Policy, step: Step, held: Floats) -> None:
        """Most runs have all that they want, so the policy is asked only about the others."""
        runs = self._runs
        is_lacking = (held == 0) & runs.is_running
        is_hoping = is_lacking & (step.age_hours is None)
        if step.age_hours is not None:
            self._ask(policy, step, is_lacking.nonzero()[0])
        has_offer = is_hoping | (step.offered > held)
        may_act = policy.may_act(held >= self._wanted, runs.has_reserve, has_offer)
        if not len(at := (may_act & runs.is_running).nonzero()[0]):
            return
        desired = self._decide(policy, step, held, at, is_hoping[at])
        runs.release_spot(at[~desired.keep_spot & (held[at] > 0)])
        if self._profile.reserve:
            runs.hold_reserve(at, desired.reserve)
        if len(growing := at[desired.take_spot]):
            asking_hours = self._asking_hours[growing] * (runs.working[growing] == 0)
            runs.grow(growing, step.offered[growing], asking_hours)

    def _decide(
        self, policy: Policy, step: Step, held: Floats, at: Indices, is_hoping: Mask
    ) -> DesiredNodes:
        """A run that is hoping takes all its nodes to be available, and asks for them if it wants
        them. A call of the policy costs far more than a further row, so what each run would do
        after a refusal is decided in the same call."""
        offered, hoping = (
            np.where(is_hoping, self._wanted, step.offered[at]),
            is_hoping.nonzero()[0],
        )
        if not len(hoping):
            return policy.decide(self._state(policy, step, held, at, offered))
        in_vain = hoping[~self._would_get_nodes(step, at[hoping])]
        rows, offered = np.append(at, at[in_vain]), np.append(offered, np.zeros(len(in_vain)))
        both = np.array(policy.decide(self._state(policy, step, held, rows, offered)))
        desired, after_refusal = both[:, : len(at)], both[:, len(at) :]
        asks = is_hoping & DesiredNodes(*desired).take_spot
        desired[:, in_vain] = np.where(asks[in_vain], after_refusal, desired[:, in_vain])
        self._ask(policy, step, asking := at[asks])
        self._refusals.note(asking, step.offered[asking] == 0, step.hours, step.length_hours)
        return DesiredNodes(*desired)

    def _would_get_nodes(self, step: Step, at: Indices) -> Mask:
        if self._zones:
            return self._zones.would_give(at, self._runs.has_reserve[at], self._least_nodes)
        return step.offered[at] >= self._least_nodes

    def _ask(self, policy: Policy, step: Step, at: Indices) -> None:
        """For these runs, which have no spot nodes, sets `step` to what they find."""
        if self._zones and len(at):
            stakes, has_reserve = partial(self._stakes, policy, step), self._runs.has_reserve[at]
            found, asking_hours = self._zones.ask(at, stakes, has_reserve, self._least_nodes)
            self._asking_hours[found], step.offered[at] = asking_hours, 0
            step.offered[found], _, step.price[found] = self._zones.here(found)
        step.offered[at] *= step.offered[at] >= self._least_nodes

    def _stakes(self, policy: Policy, step: Step, at: Indices) -> Stakes:
        left, exposed = self._runs.left[at], self._runs.exposed(at)
        return self._profile.stakes(left, exposed, policy.slack_hours(step.hours, left))

    def _state(
        self, policy: Policy, step: Step, held: Floats, at: Indices, offered: Floats
    ) -> ClusterState:
        runs, held = self._runs, held[at]
        if step.age_hours is None:
            ages_hours = self._refusals.ages_hours(at, offered > 0, step.hours)
        else:
            ages_hours = step.age_hours[at]
        return ClusterState(
            hours=step.hours,
            step_hours=step.length_hours,
            left_hours=runs.left[at],
            exposed_hours=runs.exposed(at) if policy.guards_against_hits else 0 * held,
            has_spot=held > 0,
            has_reserve=runs.has_reserve[at],
            wait_hours=runs.wait_hours(at),
            is_up=offered > 0,
            can_grow=(offered > held) & (runs.starting[at] == 0),
            age_hours=ages_hours,
            spot_rate=self._profile.spot_rate((step.price + self._traffic_prices)[at]),
            has_all_spot=held >= self._wanted,
            seen_price=self._seen_price[at],
        )
