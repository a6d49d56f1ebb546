"""Measures a machine profile: runs small programs, and fits the time model's rates to them."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.sparse import random_array

from cumulon.api.run import run
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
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
from cumulon.runtime.preparation import choose_layout
from cumulon.runtime.worker.probes import measure_bucket, measure_node
from cumulon.tiles.errors import BadTypeError, BadValueError, real_number, whole_number
from cumulon.tiles.grid import Floats
from cumulon.tiles.io.locations import is_url

ROUNDS = 5
BUDGET_SECONDS = 30.0
"""On a slow machine, the rounds of kernels are cut short to fit this."""
MOVED_EDGE, MOVED_TILE = 4096, 1024
OBJECT_BYTES = 16 * 2**20
_Cluster = LocalCluster | AttachedCluster
_ALONE = ClusterSize(1, 0)
_FITTED = (
    "flops_per_second",
    "sparse_flops_per_second",
    "elements_per_second",
    "store_bytes_per_second",
    "task_seconds",
    "tile_seconds",
)
_FREE = {name: 1e30 if name.endswith("per_second") else 1e-30 for name in _FITTED}
_BOUNDS = dict(zip(_FITTED, (1e14, 1e13, 1e13, 1e13, 1e-4, 1e-6), strict=True))
"""For a cost that is too small to show."""


class _Probe(NamedTuple):
    """A loop whose jobs mostly do one kind of work."""

    program: Program
    layout: Layout

    def seconds(self, cluster: _Cluster) -> float:
        plan = Plan.of(self.layout, "", cluster.size, None, {})
        return self.seconds_in(run(self.program, cluster, plan=plan).stats)

    def seconds_in(self, stats: dict[str, Any]) -> float:
        return float(np.dot([job["seconds"] for job in stats["job_times"]], self._runs > 0))

    def predicted(self, machine: Machine) -> float:
        timed = Splitter(self.layout.template, machine).measure(self.layout, _ALONE)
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
        probes = list(_probes(cluster))
        times = _time_in_rounds(probes, cluster, lambda done: on_progress(0.8 * done))
        machine = _fit(cluster.machine, probes, [statistics.median(each) for each in times])
        node = _on_node(cluster, measure_node)
        egress, ingress = _link_rates(cluster, machine, add_second_node)
    network = (
        "The network is that between two processes of one computer, which a real one may not match."
        if scheduler is None
        else "The network is that between a primary and a transient worker of a Dask cluster."
    )
    error = statistics.mean(
        abs(probe.predicted(machine) / statistics.median(each) - 1)
        for probe, each in zip(probes, times, strict=True)
    )
    return replace(
        machine,
        name=name or "local",
        description=(
            f"Measured on {datetime.now(UTC):%Y-%m-%d}, on {node.cpu}. The time model fits its "
            f"{len(probes)} test programs to {error:.0%} on average. {network}"
        ),
        on_demand_price=on_demand_price or ASSUMED_DOLLARS_PER_SLOT_HOUR * machine.slots,
        price_is_assumed=on_demand_price is None,
        network_bytes_per_second=egress,
        egress_bytes_per_second=egress,
        ingress_bytes_per_second=ingress,
        disk_bytes=node.disk_bytes,
        disk_bytes_per_second=node.disk_bytes_per_second,
        task_spread=min(node.task_spread, MAX_TASK_SPREAD),
        is_measured=True,
        bucket=bucket,
    )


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


def _probes(cluster: _Cluster) -> Iterator[_Probe]:
    slots, rng = cluster.machine.slots, np.random.default_rng(0)
    # Each slot gets about the same work, however many there are, within the node's memory.
    scale = min(slots, max(1, int(cluster.machine.store_memory_bytes // 2**29)))

    def dense(rows: int, columns: int, tile: int) -> Matrix:
        values = uniform(0, 2 / columns, (rows, columns), seed=rows + columns)
        return values.persist(cluster, tile=tile)

    def probe(step: Callable[[Matrix], Any], start: Matrix, count: int, tile: int) -> _Probe:
        program = Program(total=iterate(step, start, count).state[:1, :1], rewrite=False)
        return _Probe(
            program, choose_layout(program.template, cluster.machine, _ALONE, None, tile).layout
        )

    for tile, count in ((2048, 2), (512, 2)):
        square = dense(2048, 2048, tile)
        yield probe(lambda X, W=square: X @ W, dense(2048 * scale, 2048, tile), count, tile)  # type: ignore[misc]
    wide, tall = dense(4096, 4096, 2048), dense(4096 * scale, 2048, 2048)
    yield probe(lambda X: X @ wide, dense(128 * scale, 4096, 2048), 3, 2048)
    small = dense(64, 64, 2**14)
    yield probe(lambda X: X @ small, dense(2**16 * scale, 64, 2**14), 8, 2**14)
    yield probe(lambda X: X + 1, tall, 5, 2048)
    yield probe(lambda X: ((X * tall / (tall + 1) + tall) * 0.5 - X) * 0.5 + tall, tall, 2, 2048)
    yield probe(lambda x: tall.T @ (tall @ x), dense(2048, 1, 2048), 12, 2048)
    rows = 2**15 * scale
    entries: Any = random_array((rows, 2**14), density=0.002, rng=rng, format="csr")
    entries.data /= 16
    sparse = asarray(entries).persist(cluster, tile=2**14)
    yield probe(lambda X: sparse.T @ (sparse @ X), dense(2**14, 64, 2**14), 2, 2**14)
    yield probe(lambda X: X + 1, dense(512 * scale, 512, 16), 3, 16)
    # A result of over a mebibyte keeps these jobs from being sent in batches.
    yield probe(lambda X: X + 1, dense(384 * scale, 384, 384), 40, 384)


def _time_in_rounds(
    probes: list[_Probe], cluster: _Cluster, on_progress: Callable[[float], None]
) -> list[list[float]]:
    """The first round only warms up, unless there is time for no other."""
    started, rounds = time.monotonic(), list[list[float]]()
    for done in range(1, ROUNDS + 2):
        rounds.append([probe.seconds(cluster) for probe in probes])
        on_progress(done / (ROUNDS + 1))
        if (time.monotonic() - started) / done * (done + 1) > BUDGET_SECONDS:
            break
    return [list(each) for each in zip(*rounds[1:] or rounds, strict=True)]


def _fit(estimate: Machine, probes: list[_Probe], seconds: list[float]) -> Machine:
    """A prediction is linear in the unit costs, so least squares finds them all at once."""
    one_cost_each: list[dict[str, Any]] = [_FREE | {name: 1.0} for name in _FITTED]
    units = [replace(estimate, **values) for values in one_cost_each]
    amounts = np.array([[probe.predicted(unit) for unit in units] for probe in probes])
    relative = amounts / np.array(seconds)[:, None]
    scales = relative.max(axis=0)
    costs = nnls(relative / scales, np.ones(len(probes)))[0] / scales
    values: dict[str, Any] = {}
    for name, cost in zip(_FITTED, costs.tolist(), strict=True):
        is_rate = name.endswith("per_second")
        values[name] = 1 / max(cost, 1 / _BOUNDS[name]) if is_rate else max(cost, _BOUNDS[name])
    return replace(estimate, **values)


def _link_rates(
    cluster: _Cluster, machine: Machine, add_second_node: Callable[[], object]
) -> tuple[float, float]:
    """A transient node reads a matrix from the primary one, and its result is synced back."""
    X = uniform(size=(MOVED_EDGE, MOVED_EDGE), seed=0).persist(cluster, tile=MOVED_TILE)
    program = Program(total=iterate(lambda Y: Y + 1, X, 1).state[:1, :1], rewrite=False)
    nbytes = X.size * 8
    layout = choose_layout(program.template, machine, _ALONE, None, MOVED_TILE).layout
    # A job of one task would stay on the primary node.
    splits = Split(MOVED_EDGE // MOVED_TILE, 1, 1), *layout.splits[1:]
    probe = _Probe(program, Layout(layout.template, layout.tiling, splits))
    local_seconds = min(probe.seconds(cluster) for _ in range(2))
    add_second_node()
    plan = replace(Plan.of(probe.layout, "", cluster.size, None, {1: 1}), storage_primaries=True)
    runs = [run(program, cluster, plan=plan).stats for _ in range(ROUNDS)]
    remote_seconds = statistics.median(map(probe.seconds_in, runs))
    sync_seconds = statistics.median(stats["sync_times"]["seconds"] for stats in runs)
    return nbytes / max(remote_seconds - local_seconds, remote_seconds / 4), nbytes / sync_seconds
