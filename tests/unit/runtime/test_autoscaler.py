"""What a run rents after a loss, at whichever moment the loss shows."""

from itertools import count
from types import SimpleNamespace

import pytest

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.plans.resources import ClusterSize
from cumulon.runtime.autoscale import autoscaler, pool_scaler
from cumulon.runtime.autoscale.timing import AutoscaleTiming
from cumulon.runtime.cluster import Offer
from cumulon.runtime.protocol import ClusterNode
from tests.support.helpers import AtOnce, hand_plan

AT_EVERY_EVENT = AutoscaleTiming(check_seconds=0)


@pytest.fixture(autouse=True)
def without_comparisons(monkeypatch):
    monkeypatch.setattr(autoscaler.Replanner, "review", lambda *_: False)


class Rental:
    """Two spot nodes. The first is gone once the nodes have been listed so many times."""

    size, hours, profiles = ClusterSize(1, 2), 0.0, (C1_MEDIUM,)

    def __init__(self, listings):
        self.living = [ClusterNode(name, "transient", 1, 0) for name in ("doomed", "lasting")]
        self.rented, self._listings_left = 0, count(listings, -1)

    @property
    def nodes(self):
        if next(self._listings_left) == 0:
            del self.living[0]
        return list(self.living)

    def begin_run(self):
        return 0.0

    def spot_offer(self, wanted):
        return Offer(2, 0.1)

    def acquire(self, count, on_demand, unwanted):
        new = [ClusterNode(f"new {self.rented + n}", "transient", 1, 0) for n in range(count)]
        self.living += new
        self.rented += count
        return new

    def remove(self, nodes):
        self.living = [node for node in self.living if node not in nodes]


@pytest.mark.parametrize("listings", range(1, 7))
@pytest.mark.parametrize(
    ("bids_once", "is_delivering", "rented"),
    [(True, False, 0), (True, True, 0), (False, True, 0), (False, False, 1)],
)
def test_a_lost_node_is_replaced_only_without_a_plan_and_with_work_left(
    bids_once, is_delivering, rented, listings, monkeypatch
):
    monkeypatch.setattr(pool_scaler, "ThreadPoolExecutor", AtOnce)
    program = cm.Program(Y=cm.random.normal(size=(4, 4), seed=0))
    plan = hand_plan(program, 2, lambda _: (1, 1, 1)) if bids_once else None
    cluster = Rental(listings)
    keeper = autoscaler.Autoscaler(cluster, None, plan, None, AT_EVERY_EVENT)
    # The nodes were needed just now, so they are not yet returned as idle.
    keeper.observe(SimpleNamespace(needs_only_primaries=False, done=True))
    for _ in range(10):
        keeper.observe(SimpleNamespace(needs_only_primaries=is_delivering, done=False))
    keeper.close()
    assert cluster.rented == rented
    assert [node.address for node in cluster.living] == ["lasting", *["new 0"] * rented]


def test_with_no_primary_node_and_no_plan_a_run_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(pool_scaler, "ThreadPoolExecutor", AtOnce)
    cluster = Rental(-1)
    cluster.size, cluster.living, cluster.spot_offer = (
        ClusterSize(0, 2),
        [],
        lambda _: Offer(0, 0.1),
    )
    keeper, rented = autoscaler.Autoscaler(cluster, None, None, None, AT_EVERY_EVENT), []
    for cluster.hours in (0.1, 0.4, 0.6, 5):
        keeper.observe(SimpleNamespace(needs_only_primaries=False, done=False))
        rented.append(cluster.rented)
    keeper.close()
    assert (rented, cluster.living) == ([0, 0, 2, 2], [])


def test_the_reserve_stays_until_the_spot_nodes_that_replace_it_have_joined(monkeypatch):
    monkeypatch.setattr(pool_scaler, "ThreadPoolExecutor", AtOnce)
    monkeypatch.setattr(autoscaler, "backlog_of", lambda _: None)
    cluster, acquire = Rental(-1), Rental.acquire
    cluster.size, cluster.living = ClusterSize(0, 2), []
    keeper, held = autoscaler.Autoscaler(cluster, None, None, None, AT_EVERY_EVENT), []
    for wanted, has_spot in [((0, 2), False), ((2, 0), False), ((2, 0), True)]:
        keeper._provisioner = SimpleNamespace(wanted=lambda *_, wanted=wanted: wanted)
        cluster.acquire = lambda count, on_demand, _, has_spot=has_spot: acquire(
            cluster, count * (on_demand or has_spot), on_demand, None
        )
        for _ in range(4):
            keeper.observe(SimpleNamespace(needs_only_primaries=False, done=False))
        held.append([node.address for node in cluster.living])
    assert held == [["new 0", "new 1"], ["new 0", "new 1"], ["new 2", "new 3"]]
