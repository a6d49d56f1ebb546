"""Measures a machine profile: runs small programs, and fits the time model's rates to them."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from cumulon.api.calibration_fit import fit_rates
from cumulon.api.calibration_programs import calibration_programs
from cumulon.api.run import run_with
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.language.random import uniform
from cumulon.optimizer.catalog.presets import ASSUMED_DOLLARS_PER_SLOT_HOUR
from cumulon.plans.lowering.template import LoopEnd
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.plan import Plan
from cumulon.plans.resources import MAX_TASK_SPREAD, ClusterSize, Machine
from cumulon.plans.time_model.splitter import Splitter
from cumulon.reports.text.progress import progress_bar
from cumulon.runtime import host
from cumulon.runtime.backends.dask.attached import AttachedCluster, connect
from cumulon.runtime.backends.dask.local_cluster import LocalCluster
from cumulon.runtime.options import RunOptions
from cumulon.runtime.preparation import choose_layout
from cumulon.runtime.scheduler.config import Timing
from cumulon.runtime.worker.probes import measure_bucket, measure_node
from cumulon.tiles.errors import BadTypeError, BadValueError, real_number, whole_number
from cumulon.tiles.grid import Floats
from cumulon.tiles.io.locations import is_url

ROUNDS, LINK_ROUNDS = 6, 5
BUDGET_SECONDS = 25.0
"""On a slow machine, the rounds of kernels are cut short to fit this."""
MOVED_EDGE, MOVED_TILE, EXCHANGES = 4096, 1024, 3
OBJECT_BYTES = 16 * 2**20
_Cluster = LocalCluster | AttachedCluster
_ALONE = ClusterSize(1, 0)


class _Probe(NamedTuple):
    """A loop whose jobs mostly do one kind of work."""

    program: Program
    layout: Layout

    @classmethod
    def of(cls, program: Program, tile: int, machine: Machine) -> "_Probe":
        return cls(program, choose_layout(program.template, machine, _ALONE, None, tile).layout)

    def seconds(self, cluster: _Cluster) -> float:
        plan = Plan.of(self.layout, "", cluster.size, None, {})
        return self.seconds_in(_job_by_job(self.program, cluster, plan))

    def seconds_in(self, stats: dict[str, Any]) -> float:
        return float(np.dot([job["seconds"] for job in stats["job_times"]], self._runs > 0))

    def predicted(self, machine: Machine) -> float:
        splitter = Splitter(self.layout.template, machine, in_batches=False)
        timed = splitter.measure(self.layout, _ALONE)
        return float(timed.job_seconds @ self._runs)

    @property
    def _runs(self) -> Floats:
        """Of each job, but none for those after the loop, which only make the output small."""
        template = self.layout.template
        end = next(at for at, step in enumerate(template.script) if isinstance(step, LoopEnd))
        return np.array([job.runs * (job.number < end) for job in template.jobs], float)


def calibrate(
    *,
    slots: int | None = None,
    name: str | None = None,
    on_demand_price: float | None = None,
    store: str | None = None,
    scheduler: Any = None,
    **attaching: Any,
) -> Machine:
    """Measure a machine profile, by timing small programs for about half a minute.

    Parameters
    ----------
    slots : int
        The cores of this computer to use as one node. By default, all.
    name : str
        The profile's name. For EC2, it must be the instance type.
    on_demand_price : float
        In US dollars an hour. By default it is assumed, and plans say so.
    store : str
        The URL of a folder in a bucket, such as "s3://bucket/scratch". The node writes 256 MiB
        there, reads it back and removes it, to measure the bucket's speed.
    scheduler : str or distributed.Client
        Measure a primary worker of this cluster instead, and its network to a transient one.
    **attaching
        With `scheduler`, further keywords of `connect`.

    Returns
    -------
    Machine

    Examples
    --------
    >>> cm.calibrate(scheduler="tcp://127.0.0.1:8786").save("mine.json")  # doctest: +SKIP
    """
    if slots is not None:
        whole_number("slots", slots, 1, host.MAX_THREADS)
    if on_demand_price is not None:
        real_number("on_demand_price", on_demand_price, 1e-9)
    if store is not None and not is_url(store):
        raise BadValueError(
            f"the store to measure must be a URL such as s3://bucket/x, not {store!r}"
        )
    with progress_bar("Calibrating") as on_progress, _one_node(slots, scheduler, attaching) as pair:
        cluster, add_second_node = pair
        bucket = None if store is None else _on_node(cluster, measure_bucket, store, OBJECT_BYTES)
        probes = [_Probe.of(*each, cluster.machine) for each in calibration_programs(cluster)]
        seconds = _median_seconds(probes, cluster, lambda done: on_progress(0.8 * done))
        node = _on_node(cluster, measure_node)

        def predict(profile: Machine) -> Floats:
            return np.array([probe.predicted(profile) for probe in probes])

        estimate = replace(cluster.machine, task_spread=min(node.task_spread, MAX_TASK_SPREAD))
        machine = fit_rates(estimate, predict, seconds)
        links = _link_rates(cluster, machine, add_second_node)
    network = (
        "The network is that between two processes of one computer, which a real one may not match."
        if scheduler is None
        else "The network is that between a primary and a transient worker of a Dask cluster."
    )
    error = abs(predict(machine) / seconds - 1).mean()
    return replace(
        machine,
        name=name or "local",
        description=(
            f"Measured on {datetime.now(UTC):%Y-%m-%d}, on {node.cpu}. The time model fits its "
            f"{len(probes)} test programs to {error:.0%} on average. {network}"
        ),
        on_demand_price=on_demand_price or ASSUMED_DOLLARS_PER_SLOT_HOUR * machine.slots,
        price_is_assumed=on_demand_price is None,
        **links,
        disk_bytes=node.disk_bytes,
        disk_bytes_per_second=node.disk_bytes_per_second,
        is_measured=True,
        bucket=bucket,
    )


def _job_by_job(program: Program, cluster: _Cluster, plan: Plan) -> dict[str, Any]:
    """A run's statistics. A batch would hide the cost of a command, and each job's own time."""
    options = RunOptions(plan=plan, timing=Timing(batch_seconds=0))
    return run_with(program, cluster, options).stats


def _on_node(cluster: _Cluster, measure: Callable[..., Any], *arguments: Any) -> Any:
    address = cluster.nodes[0].address
    return cluster.connection.client.run(measure, *arguments, workers=[address])[address]


@contextmanager
def _one_node(
    slots: int | None, scheduler: Any, attaching: dict[str, Any]
) -> Iterator[tuple[_Cluster, Callable[[], object]]]:
    """A cluster of one primary node, and what gives it a transient one."""
    if scheduler is None:
        for keyword in attaching:
            raise BadTypeError(f"calibrate() takes {keyword} only with a scheduler, if at all")
        with LocalCluster(threads=slots) as local:
            yield local, lambda: local.add(transient=1)
        return
    if slots is not None:
        raise BadValueError("a worker's slots are its threads; leave out slots with a scheduler")
    with connect(scheduler, **attaching) as everything:
        if not everything.size.transient:
            raise BadValueError("the cluster needs a transient worker too, to measure the network")
    with connect(scheduler, primary=1, transient=0, **attaching) as attached:
        yield attached, lambda: attached.connection.membership.allow(ClusterSize(1, 1))


def _median_seconds(
    probes: list[_Probe], cluster: _Cluster, on_progress: Callable[[float], None]
) -> list[float]:
    """The first round only warms up, unless there is time for no other."""
    started, rounds = time.monotonic(), list[list[float]]()
    for done in range(1, ROUNDS + 2):
        rounds.append([probe.seconds(cluster) for probe in probes])
        on_progress(done / (ROUNDS + 1))
        if (time.monotonic() - started) / done * (done + 1) > BUDGET_SECONDS:
            break
    return [statistics.median(each) for each in zip(*rounds[1:] or rounds, strict=True)]


def _link_rates(
    cluster: _Cluster, machine: Machine, add_second_node: Callable[[], object]
) -> dict[str, Any]:
    """From how much longer programs take with a transient node than without."""
    X = uniform(size=(MOVED_EDGE, MOVED_EDGE), seed=0).persist(cluster, tile=MOVED_TILE)
    nbytes, tiles = X.size * 8, MOVED_EDGE // MOVED_TILE

    def probe(final: Matrix, *splits: Split) -> _Probe:
        program = Program(total=final[:1, :1], rewrite=False)
        layout = _Probe.of(program, MOVED_TILE, machine).layout
        splits += layout.splits[len(splits) :]
        return _Probe(program, Layout(layout.template, layout.tiling, splits))

    # A job of one task would stay on the primary node.
    one_way = probe(iterate(lambda Y: Y + 1, X, 1).state, Split(tiles, 1, 1))
    # Rows are made from columns and columns from rows, so half of what a node reads is remote.
    pair = iterate(lambda pair: (pair[1] + 1, pair[0] + 2), (X, X), EXCHANGES).state
    groups = min(2 * machine.slots, tiles)
    both_ways = probe(pair[0] + pair[1], Split(groups, 1, 1), Split(1, groups, 1))
    alone = [min(each.seconds(cluster) for _ in range(2)) for each in (one_way, both_ways)]
    add_second_node()

    # A transient node reads the matrix from the primary one, and its result is synced back.
    plan = replace(Plan.of(one_way.layout, "", cluster.size, None, {1: 1}), storage_primaries=True)
    runs = [_job_by_job(one_way.program, cluster, plan) for _ in range(LINK_ROUNDS)]
    fed_seconds = statistics.median(map(one_way.seconds_in, runs))
    sync_seconds = statistics.median(stats["sync_times"]["seconds"] for stats in runs)
    network = egress = nbytes / _excess(fed_seconds, alone[0])
    # With few slots, sending takes a core that is needed for work. That shows if both nodes work.
    if groups == 2 * machine.slots:
        seconds = statistics.median(both_ways.seconds(cluster) for _ in range(LINK_ROUNDS))
        node_bytes = 2 * EXCHANGES * nbytes / 4
        network = node_bytes / _excess(seconds, alone[1] / 2)
    return {
        "network_bytes_per_second": network,
        "mirror_bytes_per_second": network,
        "egress_bytes_per_second": egress,
        "ingress_bytes_per_second": nbytes / sync_seconds,
    }


def _excess(seconds: float, local_seconds: float) -> float:
    """Noise must not make a link seem free."""
    return max(seconds - local_seconds, seconds / 4)
