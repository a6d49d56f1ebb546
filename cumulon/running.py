"""Running programs and matrices: `run`, `compute` and `persist`."""

import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program, compile_for
from cumulon.language.sources import zeros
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
from cumulon.runtime.outputs import Output, Outputs, open_outputs, require_returnable, with_paths
from cumulon.runtime.persisted import HOMES, Persisted
from cumulon.runtime.preparation import choose_layout, find_plan, require_data, require_room
from cumulon.tiles.errors import BadTypeError, BadValueError, TooLargeError
from cumulon.tiles.files import PathLike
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
    format: str | None = None,
) -> Result:
    """Run a program on `cluster`, or inside this process.

    `plan` gives the syncs and the tiling, and `tile` forces square tiles. `hit_at` is a drill: it
    kills the transient nodes once that share of the tasks is done. With `out`, each output is
    saved in that folder, as NAME.npy or, if sparse, NAME.npz unless `format` says otherwise, and
    comes back as a lazy matrix.
    """
    started = time.perf_counter()
    template, plan = compile_for(program, find_plan(plan))
    require_data(template)
    wanted = wanted_outputs(program, template, out, format)
    execution = _Execution(template, cluster, plan, tile)
    with open_outputs(execution.layout, wanted) as outputs:
        coordinator = execution.carry_out(outputs, hit_at)
        arrays = outputs.finish()
    files = {name: output.path for name, output in wanted.items() if output.path}
    values = {
        name: _reloaded(files[name], matrix)
        if files
        else arrays[name]
        if matrix.ndim
        else arrays[name][()]
        for name, matrix in program.outputs.items()
    }
    stats = {"seconds": time.perf_counter() - started, "jobs": len(template.jobs)}
    paths = {name: str(path) for name, path in files.items()}
    return Result(values, stats | asdict(coordinator.counts) | {"outputs": paths})


def wanted_outputs(
    program: Program, template: Template, out: PathLike | None, format: str | None
) -> dict[str, Output]:
    """Refuses what could not be delivered. A vector is always returned dense."""
    wanted = {
        name: Output(matrix.shape, matrix.node.is_sparse and matrix.ndim == 2)
        for name, matrix in program.outputs.items()
    }
    if out is not None:
        return with_paths(wanted, out, format)
    if format is not None:
        raise BadValueError("format is for saved outputs; give a folder too, with out= or --out")
    require_returnable(template, wanted)
    return wanted


def _reloaded(path: Path, like: Matrix) -> Matrix:
    """Not every format holds a vector's shape, or every dtype."""
    if not like.size:
        return zeros(like.shape, like.dtype)
    return load(path).reshape(like.shape).astype(like.dtype)


def compute(*matrices: Any, cluster: Cluster | None = None, tile: int | None = None) -> Any:
    """Compute matrices together, sharing common work. Returns a tuple of arrays."""
    if not matrices:
        return ()
    outputs = {f"output{number}": matrix for number, matrix in enumerate(matrices, 1)}
    return tuple(run(Program(**outputs), cluster, tile=tile).values())


def compute_if_small(matrix: Matrix) -> Any:
    program = Program(output=matrix)
    flops, nbytes = program.template.flops, sum(m.nbytes for m in program.template.matrices)
    nbytes = max(nbytes, matrix.size * matrix.dtype.itemsize)
    if flops > SMALL_RUN_FLOPS or nbytes > SMALL_RUN_BYTES:
        raise TooLargeError(
            f"turning this matrix into an array takes {format_flops(flops)} over "
            f"{format_bytes(nbytes)}, too much to start silently; call .compute()"
        )
    value = run(program)["output"]
    return value.toarray() if hasattr(value, "toarray") else value


def persist(matrix: Matrix, cluster: Cluster, tile: int | None) -> Matrix:
    template = Program(output=matrix).template
    require_data(template)
    execution = _Execution(template, cluster, None, tile)
    coordinator = execution.carry_out(None)
    number, inventory = coordinator.history.bound[template.outputs["output"]], coordinator.inventory
    grid = execution.layout.grid(template.outputs["output"])
    holders = {
        (row, column): inventory.primary_holder(TileKey(number, WHOLE, row, column))
        for row, column in np.ndindex(grid.counts)
    }
    facts = matrix.shape, matrix.dtype, matrix.node.density
    source = Persisted(execution.name, number, grid, holders, *facts)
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
        self.name = uuid.uuid4().hex
        self.cluster = _cluster_for(template, cluster)
        self._syncs = {job: plan.sync_every.get(job, 1) for job in plan.syncs} if plan else {}
        self.layout = choose_layout(
            template, self.cluster.machine, self.cluster.size, plan, tile
        ).layout
        require_room(self.layout, self.cluster.primary_store_bytes)
        for warning in template.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    def carry_out(self, outputs: Outputs | None, hit_at: float | None = None) -> Coordinator:
        """Without `outputs`, the program's one output stays on the cluster."""
        session = self.cluster.open_session(self.name)
        kept = None
        try:
            sinks = outputs.on_nodes if outputs else None
            coordinator = Coordinator(self.layout, self._syncs, session.nodes, self._regroup, sinks)
            history = coordinator.history
            drill = None if hit_at is None else Drill(self.cluster, session, hit_at)
            with progress_bar("Running") as on_progress:
                on_output = partial(outputs.put, history) if outputs else lambda _: None
                drive(coordinator, session, on_output, on_progress, drill)
            if not outputs:
                (kept,) = (history.bound[matrix] for matrix in history.template.outputs.values())
        finally:
            self.cluster.release(self.name, kept)
            session.close()
        for origin in sorted(history.unconverged):
            message = f"{origin}: the loop did not converge; it stopped at max_iter"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return coordinator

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
