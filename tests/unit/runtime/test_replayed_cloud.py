"""A history of pools as a cloud, on a clock and a cluster that the test holds."""

from dataclasses import replace
from itertools import count
from threading import Event

import pytest

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.policy.zones import ASK_HOURS, Stakes, assumed_outlook
from cumulon.plans.provisioning import Provisioning, SpotPool
from cumulon.plans.resources import ClusterSize
from cumulon.runtime.autoscale.replayed_cloud import RETRY_HOURS, ReplayedCloud
from cumulon.runtime.autoscale.replayed_market import ReplayedMarket
from cumulon.runtime.protocol import ClusterNode
from tests.support.helpers import hand_plan

OWN, OTHER = replace(C1_MEDIUM, name="own"), replace(C1_MEDIUM.slowed(2), name="other")
PLAN = hand_plan(cm.Program(Y=cm.ones(4) + 1), 4, lambda _: (1, 1, 1), transient=4)
PLAN = replace(PLAN, machine="own", profiles=(OWN,), pool_profiles=(OTHER,))


class Processes:
    size, pace = ClusterSize(0, 4), OWN

    def __init__(self):
        self._paces, self._names = {}, count()
        self.add(4, OWN)

    @property
    def nodes(self):
        return list(self._paces)

    def add(self, transient, pace):
        new = [ClusterNode(str(next(self._names)), "transient", 1, 0) for _ in range(transient)]
        self._paces |= dict.fromkeys(new, pace)
        return new

    def remove(self, nodes):
        for node in nodes:
            self._paces.pop(node, None)

    def machine_of(self, node):
        return self._paces[node]


class Clock(Event):
    """An hour a second. Waiting on it, as on a request that is still wanted, moves it on."""

    hours = 0.0

    def wait(self, seconds):
        self.hours += seconds + 1e-12


def replay_of(tmp_path, pools):
    """`pools` maps "zone type" to its price, and its nodes by hour."""
    rows = ["hours,zone,instance_type,price,nodes"]
    for name, (price, counts) in pools.items():
        counts = counts | {100: list(counts.values())[-1]}
        rows += [f"{hour},{name.replace(' ', ',')},{price},{n}" for hour, n in counts.items()]
    (tmp_path / "pools.csv").write_text("\n".join(rows))
    return cm.Replay(tmp_path / "pools.csv")


def plan_with(*pools, zones=()):
    known = Provisioning(assumed_outlook("", 0).spells, 0.1, 0, zones=zones) if zones else None
    return replace(PLAN, pools=tuple(SpotPool(*each.split()) for each in pools), provisioning=known)


def launched(tmp_path, pools, plan=None, boot_hours=0):
    market = ReplayedMarket(replay_of(tmp_path, pools), plan or plan_with(*pools), False, 0.1)
    clock = Clock()
    cloud = ReplayedCloud(Processes(), market, Stakes(0, 0, 1), lambda: clock.hours, 1, boot_hours)
    cloud.launch()
    return cloud, clock


def types_in(cloud):
    return sorted(cloud.machine_of(node).name for node in cloud.nodes)


def test_the_cheapest_pool_gives_what_it_has_takes_only_its_own_and_charges_its_price(tmp_path):
    pools = {"a own": (0.3, {0: 4}), "a other": (0.1, {0: 3, 2: 1, 50: 4})}
    cloud, clock = launched(tmp_path, pools)
    assert types_in(cloud) == ["other"] * 3 + ["own"]
    for clock.hours in (2, 2.001):
        cloud.advance(clock.hours)
    assert types_in(cloud) == ["other", "own"]
    assert (cloud.tally.losses, cloud.tally.partial_losses) == (1, 1)
    assert len(cloud.acquire(2, False, clock)) == 2
    assert types_in(cloud) == ["other"] + ["own"] * 3
    cloud.advance(3)
    assert cloud.spot_cost == pytest.approx(2 * (0.3 + 0.3) + (0.1 + 0.9), rel=1e-3)


THREE_ZONES = {
    "a own": (0.1, {0: 4, 1: 0}),
    "b own": (0.2, {0: 0, 5: 2}),
    "c own": (0.3, {0: 4, 3: 0, 8: 4}),
}


def test_a_run_learns_of_empty_zones_only_by_asking_and_pays_in_time(tmp_path):
    cloud, clock = launched(tmp_path, THREE_ZONES)
    clock.hours = 2
    cloud.advance(2)
    assert (cloud.nodes, cloud.spot_offer().nodes, cloud.zones.age_hours("b", 2)) == ([], 4, 2)
    assert len(cloud.acquire(4, False, clock)) == 4
    # The zone that has just taken its nodes back is not asked.
    assert (cloud.used_zones, clock.hours) == (["a", "c"], pytest.approx(2 + ASK_HOURS))
    assert cloud.zones.age_hours("b", clock.hours) <= 2 * ASK_HOURS
    clock.hours = 4
    assert cloud.acquire(4, False, clock) == []
    assert cloud.acquire(4, False, clock) == []
    assert cloud.spot_offer().nodes == 0
    cloud.advance(clock.hours + RETRY_HOURS)
    assert cloud.spot_offer().nodes == 4


def test_nodes_are_in_one_zone_and_a_move_is_for_all_or_none(tmp_path):
    cloud, clock = launched(tmp_path, THREE_ZONES)
    clock.hours = 6
    reserve = cloud.acquire(2, True, clock)
    assert cloud.acquire(4, False, clock) == cloud.move(4, ["b", "c"], clock) == []
    assert cloud.nodes == reserve
    clock.hours = 9
    assert cloud.move(4, ["b", "c"], clock) == cloud.nodes
    assert (len(cloud.nodes), cloud.used_zones) == (4, ["a", "c"])
    assert cloud.tally.reserve_node_hours == pytest.approx(2 * 3, rel=1e-2)


def test_nodes_that_are_taken_back_while_they_start_never_join(tmp_path):
    pools = {"a own": (0.1, {0: 0, 1: 4, 1.5: 0}), "b own": (0.2, {0: 0})}
    cloud, clock = launched(tmp_path, pools, boot_hours=5)
    clock.hours, wait = 1, clock.wait
    clock.wait = lambda seconds: wait(seconds) or cloud.advance(clock.hours)
    assert cloud.acquire(4, False, clock) == cloud.nodes == []
    assert clock.hours < 1.6 and cloud.tally.losses == 0


def test_nodes_away_from_the_primary_nodes_pay_for_their_traffic(tmp_path):
    zones = assumed_outlook("b", 0.2), replace(assumed_outlook("c", 0.3), traffic_price=0.05)
    cloud, _ = launched(tmp_path, THREE_ZONES, plan_with("b own", "c own", zones=zones))
    cloud.advance(2)
    assert (cloud.used_zones, cloud.spot_cost) == (["c"], pytest.approx(8 * 0.35, rel=1e-2))


def test_a_fallback_zone_is_asked_only_for_a_move(tmp_path):
    zones = assumed_outlook("b", 0.2), replace(assumed_outlook("c", 0.3), is_fallback=True)
    cloud, clock = launched(tmp_path, THREE_ZONES, plan_with("b own", "c own", zones=zones))
    assert cloud.nodes == cloud.acquire(4, False, clock) == []
    assert (len(cloud.move(4, cloud.zones.ranked(cloud.hours), clock)), cloud.zone) == (4, "c")


def test_a_history_without_a_plan_shows_the_moves_that_its_zones_force(tmp_path):
    by_turns = {
        f"{zone} own": (0.1, {hour: 4 * (hour % 4 != empty) for hour in range(100)})
        for zone, empty in (("a", 1), ("b", 3))
    }
    spells = ReplayedMarket(replay_of(tmp_path, by_turns), None, False, 0.1).fitted.spells
    assert spells.move_hazards and max(spells.move_hazards) > 0


LISTED = tuple(assumed_outlook(zone, 0.1) for zone in "bc")


@pytest.mark.parametrize(
    ("plan", "has_primary", "pools"),
    [
        (None, True, "a b b c"),
        (plan_with("c own", "b other", "z own"), False, "c b-other"),
        (plan_with("b other", "c own", "b own"), True, "b-other b"),
        (plan_with("b own", "a own", "c own", zones=LISTED), True, "b c"),
        (plan_with(), False, "a b c"),
        (plan_with(), True, "a"),
        (plan_with("z own"), False, "a b b-other c"),
        (plan_with("z own"), True, "a"),
        (plan_with("z own", zones=(assumed_outlook("z", 0.1),)), True, "a"),
    ],
)
def test_a_plan_keeps_to_its_pools_and_its_primary_nodes_zone(plan, has_primary, pools, tmp_path):
    down = {0: 4, 50: 0}
    history = {"a own": {0: 4}, "b own": down, "b other": down, "c own": down}
    replay = replay_of(tmp_path, {name: (0.1, counts) for name, counts in history.items()})
    market = ReplayedMarket(replay, plan, has_primary, 0.1)
    names = [pool.zone + "-other" * (pool.profile == OTHER) for pool in market.pools]
    is_ranked = plan and len(plan.pools) > 1
    assert (names if is_ranked else sorted(names)) == pools.split()
    assert (market.outlooks.get("b") == LISTED[0]) == bool(
        plan and plan.provisioning and plan.provisioning.zones == LISTED
    )
