"""Nodes that are told of their end, by a mock of each cloud or by SIGTERM."""

import os
import signal
from contextlib import nullcontext
from dataclasses import replace

import psutil
import pytest

import cumulon as cm
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.protocol import NodeNoticed, Sync
from tests.integration.runtime.test_faults import Meddler, row_by_row
from tests.support import notices
from tests.support.helpers import same_bits, until, wait_for_exit
from tests.support.marks import slow, slow_except
from tests.support.metadata_mock import MetadataMock
from tests.support.simulated import SimulatedCluster, jobs_in
from tests.support.simulator import Fault

pytestmark = pytest.mark.usefixtures("long_jobs")


@pytest.fixture
def mock():
    with MetadataMock() as mock:
        yield mock


@pytest.mark.parametrize(("cloud", "seconds"), [("aws", 1000), ("gcp", 30), ("Azure", 1000)])
def test_each_clouds_notice_is_read(mock, cloud, seconds, monkeypatch):
    monkeypatch.setenv("http_proxy", os.environ["AWS_ENDPOINT_URL"])
    source = NoticeSource.of(cloud, mock.address)
    assert source.seconds_left() is None
    mock.give_notice(1000)
    assert 0.7 * seconds < source.seconds_left() <= seconds


def test_a_neighbours_notice_and_a_service_that_is_down_are_none(mock):
    mock.reclaimed = "another-vm"
    mock.give_notice(30)
    assert NoticeSource("azure", mock.address).seconds_left() is None
    assert NoticeSource("gcp", os.environ["AWS_ENDPOINT_URL"]).seconds_left() is None


def test_no_service_is_asked_unless_it_is_turned_on(mock, monkeypatch):
    assert NoticeSource.of(None, None) is None
    assert NoticeSource("aws")._address_here() is None
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock.address)
    with cm.LocalCluster(1, 1) as cluster:
        assert (cm.ones(3) + 1).compute(cluster).sum() == 6
    assert mock.requests == 0
    for arguments in [("ibm", None), (None, mock.address), ("aws", "file:///etc")]:
        with pytest.raises(cm.CumulonError, match="notice"):
            NoticeSource.of(*arguments)


def flops_redone(program, job, cluster, warn, share, order=None):
    """The nodes go once `share` of the deficient bytes have been asked for: a notice without a
    clock. With none they just go."""
    plan, allowed = replace(notices.plan_by_rows(program), transient=cluster.size.transient), []

    def hit(deficient_bytes):
        allowed.append(share * deficient_bytes)
        warn() if share else cluster.kill_transient_nodes()

    class Link(Meddler):
        def send(self, command):
            if isinstance(command.work, Sync) and command.work.is_urgent:
                for key in list(command.work.reads):
                    allowed[0] -= 8 * notices.TILE**2
                    if allowed[0] < 0:
                        del command.work.reads[key]
            super().send(command)

    with notices.after_job(job, hit), order or nullcontext():
        result = cm.run(program, Link(cluster, lambda _: None), plan=plan)
    calm = cm.run(program, plan=plan)
    assert all(same_bits(result[name], calm[name]) for name in calm)
    return result.stats["flops_recomputed"]


@pytest.mark.broad
def test_a_notice_from_the_mock_spares_recomputation_and_the_order_matters(mock):
    program = notices.chain()
    with cm.LocalCluster(1, 0, threads=1, notices="aws", notice_address=mock.address) as cluster:

        def warn():
            mock.give_notice(120)
            until(lambda: cluster.connection.membership.noticed)
            mock.deadline = None

        def redone(share, order=None):
            until(lambda: not cluster.connection.membership.noticed)
            cluster.add(transient=1)
            return flops_redone(program, 5, cluster, warn, share, order)

        assert 0 == redone(1) < redone(0)
        assert redone(0.5) < redone(0.5, notices.in_random_order(0))


@pytest.mark.parametrize(("program", "job"), [slow(notices.chain, 5), (notices.fork, 6)])
@pytest.mark.parametrize("share", [slow(0.1), 0.5])
def test_a_short_notice_is_better_spent_than_at_random(program, job, share):
    def redone(order=None):
        cluster = SimulatedCluster(1, 3)

        def warn():
            # The connection stands in for the clock.
            cluster._answers += [NodeNoticed(f"t{n}", 1e6) for n in range(3)]

        return flops_redone(program(), job, cluster, warn, share, order)

    assert redone() < min(redone(notices.in_random_order(seed)) for seed in range(2))


@pytest.mark.parametrize("doomed", [["t0"], ["p0"], ["t0", "t1", "p0"]])
@pytest.mark.parametrize("event", slow_except(range(3, 40, 6), 9, 27))
def test_a_noticed_node_gets_no_task_and_with_time_nothing_is_redone(doomed, event, monkeypatch):
    monkeypatch.setattr("tests.support.simulator.NOTICE_TASKS", 1e6)
    program, plan, expected = row_by_row(10)
    cluster = SimulatedCluster(1, 3, faults={event: [Fault("notice", node) for node in doomed]})
    next_event, told = cluster.next_event, set()

    def note_notices():
        if isinstance(found := next_event(), NodeNoticed):
            told.add(found.node)
        return found

    def check(command):
        assert not (jobs_in(command) and command.node in told)

    cluster.next_event = note_notices
    result = cm.run(program, Meddler(cluster, check), plan=plan)
    assert same_bits(result["X"], expected)
    assert (result.stats["notices"], result.stats["tiles_recomputed"]) == (len(doomed), 0)


def test_sigterm_is_a_notice_and_the_worker_then_ends():
    program, plan, expected = row_by_row(12)
    with cm.LocalCluster(primary=1, transient=2, threads=1) as cluster:
        busy, idle = (psutil.Process(node.pid) for node in cluster.nodes[1:])

        def terminate(_):
            busy.send_signal(signal.SIGTERM)
            until(lambda: cluster.connection.membership.noticed)

        with notices.after_job(0, terminate):
            result = cm.run(program, cluster, plan=plan)
        idle.terminate()
        wait_for_exit(busy)
        wait_for_exit(idle)
    assert same_bits(result["X"], expected)
    assert [result.stats[key] for key in ("notices", "hits", "tiles_recomputed")] == [1, 1, 0]
