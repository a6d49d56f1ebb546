"""Running programs and matrices: `run`, `compute` and `persist`."""

import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program, template_of
from cumulon.optimizer.splitting import ClusterSize, Splitter
from cumulon.plans.layout import Layout
from cumulon.plans.leaves import Input
from cumulon.plans.plan import Plan
from cumulon.plans.template import Template
from cumulon.reports.progress import progress_bar
from cumulon.runtime.cluster import Cluster
from cumulon.runtime.coordinator import Coordinator
from cumulon.runtime.driver import Drill, drive
from cumulon.runtime.embedded import EmbeddedCluster
from cumulon.runtime.messages import Delivered
from cumulon.runtime.outputs import open_outputs, output_paths
from cumulon.runtime.persisted import HOMES, Persisted
from cumulon.runtime.preparation import choose_layout, find_plan, require_data, require_room
from cumulon.tiles.errors import BadTypeError, BadValueError, TooLargeError
from cumulon.tiles.files import PathLike, make_folder
from cumulon.tiles.store import WHOLE, TileKey
from cumulon.tiles.units import format_bytes, format_flops

SMALL_RUN_FLOPS = 1e11
SMALL_RUN_BYTES = 2**30


class Result(Mapping[str, Any]):
    """A run's outputs by name, and its `stats`."""

    def __init__(self, outputs: dict[str, Any], stats: dict[str, Any]) -> None:
        self._outputs = outputs
        self.stats = stats

    def __getitem__(self, name: str) -> Any:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"cumulon.Result(outputs={list(self)}, stats={self.stats})"


def run(
    program: Program,
    cluster: Cluster | None = None,
    *,
    plan: Plan | PathLike | None = None,
    tile: int | None = None,
    hit_at: float | None = None,
    out: PathLike | None = None,
) -> Result:
    """Run a program on `cluster`, or inside this process.

    `plan` gives the syncs and the tiling, and `tile` forces square tiles. `hit_at` is a drill: it
    kills the transient nodes once that share of the tasks is done. With `out`, each output is
    saved in that folder as NAME.npy, and comes back as a lazy matrix.
    """
    started = time.perf_counter()
    template = template_of(program)
    execution = _Execution(template, cluster, find_plan(plan), tile)
    for warning in template.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    paths = {} if out is None else output_paths(make_folder(out), program.outputs)
    shapes = {name: matrix.shape for name, matrix in program.outputs.items()}
    with open_outputs(execution.layout, shapes, paths) as outputs:
        coordinator = execution.carry_out(outputs.put, hit_at)
    values = {
        name: load(paths[name]) if paths else array if array.ndim else array[()]
        for name, array in outputs.arrays.items()
    }
    stats = {"seconds": time.perf_counter() - started, "jobs": len(template.jobs)}
    files = {name: str(path) for name, path in paths.items()}
    return Result(values, stats | asdict(coordinator.counts) | {"outputs": files})


def compute(*matrices: Any, cluster: Cluster | None = None, tile: int | None = None) -> Any:
    """Compute matrices together, sharing common work. Returns a tuple of arrays."""
    if not matrices:
        return ()
    outputs = {f"output{number}": matrix for number, matrix in enumerate(matrices, 1)}
    return tuple(run(Program(**outputs), cluster, tile=tile).values())


def compute_if_small(matrix: Matrix) -> Any:
    program = Program(output=matrix)
    flops, nbytes = program.template.flops, sum(m.nbytes for m in program.template.matrices)
    if flops > SMALL_RUN_FLOPS or nbytes > SMALL_RUN_BYTES:
        raise TooLargeError(
            f"turning this matrix into an array takes {format_flops(flops)} over "
            f"{format_bytes(nbytes)}, too much to start silently; call .compute()"
        )
    return run(program)["output"]


def persist(matrix: Matrix, cluster: Cluster, tile: int | None) -> Matrix:
    execution = _Execution(Program(output=matrix).template, cluster, None, tile)
    number = execution.layout.template.outputs["output"]
    inventory = execution.carry_out(keep=number).inventory
    grid = execution.layout.grid(number)
    holders = {
        (row, column): inventory.primary_holder(TileKey(number, WHOLE, row, column))
        for row, column in np.ndindex(grid.counts)
    }
    source = Persisted(execution.name, number, grid, holders, matrix.shape, matrix.dtype)
    HOMES[source] = execution.cluster
    return Matrix.from_leaf(Input(None, source), matrix.shape, matrix.dtype)


def unpersist(matrix: Matrix) -> None:
    leaf = matrix.node.op
    if isinstance(leaf, Input) and isinstance(leaf.source, Persisted) and leaf.source in HOMES:
        HOMES.pop(leaf.source).release(leaf.source.run)


class _Execution:
    """One run, checked and laid out."""

    def __init__(
        self, template: Template, cluster: Cluster | None, plan: Plan | None, tile: int | None
    ) -> None:
        require_data(template)
        self.name = uuid.uuid4().hex
        self.cluster = _cluster_for(template, cluster)
        self._syncs = set(plan.syncs) if plan else set()
        self.layout = choose_layout(
            template, self.cluster.machine, self.cluster.size, plan, tile
        ).layout
        require_room(self.layout, self.cluster.primary_store_bytes)

    def carry_out(
        self,
        on_output: Callable[[Delivered], None] = lambda _: None,
        hit_at: float | None = None,
        keep: int | None = None,
    ) -> Coordinator:
        """With `keep`, that matrix stays on the cluster and nothing is collected."""
        session = self.cluster.open_session(self.name)
        kept = None
        try:
            coordinator = Coordinator(
                self.layout,
                self._syncs,
                session.nodes,
                regroup=self._regroup,
                collect=keep is None,
            )
            drill = None if hit_at is None else Drill(self.cluster, session, hit_at)
            with progress_bar("Running") as on_progress:
                drive(coordinator, session, on_output, on_progress, drill)
            kept = keep
            return coordinator
        finally:
            self.cluster.release(self.name, kept)
            session.close()

    def _regroup(self, size: ClusterSize) -> Layout:
        return (
            Splitter(self.layout.template, self.cluster.machine).regroup(self.layout, size).layout
        )


def _cluster_for(template: Template, cluster: Cluster | None) -> Cluster:
    """The one given; otherwise that of a persisted input, or an embedded one."""
    if cluster is not None and not isinstance(cluster, Cluster):
        raise BadTypeError(f"expected a cluster such as cm.LocalCluster(), not {cluster!r}")
    for leaf, matrix in zip(template.inputs, template.matrices, strict=False):
        if isinstance(leaf.source, Persisted):
            if leaf.source not in HOMES:
                raise BadValueError(f"the matrix persisted at {matrix.origin} was unpersisted")
            cluster = cluster or HOMES[leaf.source]
            if cluster is not HOMES[leaf.source]:
                raise BadValueError(
                    f"the matrix persisted at {matrix.origin} is on another cluster"
                )
    return cluster or EmbeddedCluster()
