"""Running programs and matrices: `run`, `compute` and `persist`."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.program import Program, compile_for, template_of
from cumulon.language.sources import zeros
from cumulon.plans.graph import all_nodes
from cumulon.plans.leaves import Input
from cumulon.plans.plan import Plan
from cumulon.plans.template import Template
from cumulon.reports.progress import progress_bar
from cumulon.runtime.cluster import Cluster, Rented
from cumulon.runtime.coordinator import Coordinator
from cumulon.runtime.execution import Execution
from cumulon.runtime.outputs import Output, Outputs, open_outputs, require_returnable, with_paths
from cumulon.runtime.persisted import HOMES, Persisted
from cumulon.runtime.preparation import find_plan, require_data, store_policy
from cumulon.runtime.replay import Replay
from cumulon.runtime.staging import (
    Staged,
    glimpsed_workdir,
    require_free_names,
    staged_outputs,
    staged_workdir,
)
from cumulon.runtime.workdir import Manifest, Workdir, open_workdir, unfinished_run
from cumulon.tiles.errors import BadTypeError, BadValueError, TooLargeError
from cumulon.tiles.files import PathLike
from cumulon.tiles.grid import Index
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
        return f"cumulon.Result(outputs={list(self)}, seconds={self.stats['seconds']:.3g})"

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import result_html

        return result_html(self._outputs, self.stats)


def run(
    program: Program,
    cluster: Cluster | None = None,
    *,
    plan: Plan | PathLike | None = None,
    tile: int | None = None,
    hit_at: float | None = None,
    out: PathLike | None = None,
    format: str | None = None,
    workdir: PathLike | None = None,
    resume: bool = False,
    io_policy: str | None = None,
    storage_primaries: bool | None = None,
    replay: Replay | PathLike | None = None,
) -> Result:
    """Run a program on `cluster`, or inside this process.

    `plan` gives the syncs and the tiling, and `tile` forces square tiles. `hit_at` is a drill: it
    kills the transient nodes once that share of the tasks is done. With `out`, each output is
    saved in that folder, as NAME.npy or, if sparse, NAME.npz unless `format` says otherwise, and
    comes back as a lazy matrix. With `workdir`, the primary store is kept in that folder, and
    `resume` goes on from what an unfinished run has left there. Both folders may be URLs.
    `io_policy` and `storage_primaries` override how the plan uses the two stores. `replay` drives
    the cluster's transient nodes from a history.
    """
    started = time.perf_counter()
    require_data(template_of(program))
    replay = replay if replay is None or isinstance(replay, Replay) else Replay(replay)
    with (
        staged_workdir(workdir, resume) as work,
        staged_outputs(out) as saved,
        ExitStack() as stack,
    ):
        identity = None if workdir is None else program.identity()
        if earlier := unfinished_run(work.folder, resume, identity, work.remote):
            plan, tile = earlier.continued_by(find_plan(plan)), None
        template, plan = compile_for(program, find_plan(plan))
        if earlier and plan is None:
            raise BadValueError(f"the work directory {workdir} was made for other jobs; remove it")
        wanted = _wanted_outputs(program, template, saved, format)
        policy = store_policy(io_policy, storage_primaries, plan)
        execution = Execution(template, cluster, plan, tile, hit_at, policy, replay)
        _warn(template.warnings)
        outputs = stack.enter_context(open_outputs(execution.layout, wanted))

        @cache
        def opened_workdir() -> Workdir:
            folder = work.folder or f"cumulon-stopped-{execution.name[:8]}"
            manifest = Manifest(*identity or program.identity(), execution.as_plan())
            return stack.enter_context(open_workdir(folder, manifest, work.remote))

        kept_in = None if workdir is None else opened_workdir()
        coordinator = _carry_out(execution, outputs, kept_in, opened_workdir)
        arrays = outputs.finish()
    paths = {name: output.path for name, output in wanted.items() if output.path}
    files = {n: f"{str(out).rstrip('/')}/{p.name}" if saved.remote else p for n, p in paths.items()}
    values = {name: array if array.ndim else array[()] for name, array in arrays.items()}
    values |= {name: _reloaded(path, program.outputs[name]) for name, path in files.items()}
    shown = {n: saved.remote.url_of(p.name) if saved.remote else str(p) for n, p in paths.items()}
    stats: dict[str, Any] = {"seconds": time.perf_counter() - started, "jobs": len(template.jobs)}
    stats |= asdict(coordinator.counts) | {"outputs": shown} | execution.times(coordinator)
    stats["warnings"] = [*template.warnings, *_unconverged(coordinator)]
    stats |= {"bill": cluster.bill()} if isinstance(cluster, Rented) else {}
    return Result({name: values[name] for name in program.outputs}, stats)


def _carry_out(
    execution: Execution,
    outputs: Outputs | None,
    workdir: Workdir | None = None,
    workdir_for_a_stop: Callable[[], Workdir] | None = None,
) -> Coordinator:
    with progress_bar("Running") as on_progress:
        coordinator = execution.carry_out(outputs, on_progress, workdir, workdir_for_a_stop)
    _warn(_unconverged(coordinator))
    return coordinator


def _unconverged(coordinator: Coordinator) -> list[str]:
    stopped = sorted(coordinator.history.unconverged)
    return [f"{origin}: the loop did not converge; it stopped at max_iter" for origin in stopped]


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        # Each names the user's line itself.
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def check_places(
    program: Program,
    out: PathLike | None,
    format: str | None,
    workdir: PathLike | None,
    resume: bool,
) -> Manifest | None:
    """Refuses what `run` would of its data and folders. Returns the run to go on with."""
    require_data(program.template)
    with staged_outputs(out) as saved:
        _wanted_outputs(program, program.template, saved, format)
    with glimpsed_workdir(workdir) as work:
        identity = None if workdir is None else program.identity()
        return unfinished_run(work.folder, resume, identity, work.remote)


def _wanted_outputs(
    program: Program, template: Template, out: Staged, format: str | None
) -> dict[str, Output]:
    """Refuses what could not be delivered. A vector is always returned dense."""
    wanted = {
        name: Output(matrix.shape, matrix.node.is_sparse and matrix.ndim == 2)
        for name, matrix in program.outputs.items()
    }
    if out.folder is not None:
        require_free_names(out, wanted := with_paths(wanted, out.folder, format))
        return wanted
    if format is not None:
        raise BadValueError("format is for saved outputs; give a folder too, with out= or --out")
    require_returnable(template, wanted)
    return wanted


def _reloaded(path: PathLike, like: Matrix) -> Matrix:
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
    inputs = (node.op for node in all_nodes([matrix.node]) if isinstance(node.op, Input))
    if matrix.node.scope or any(leaf.source is None for leaf in inputs):
        raise BadTypeError(
            f"{user_line()}: NumPy, SciPy or pandas asked for the values of a matrix that has none "
            "yet. Use cumulon's own function, or wrap the other operand in cm.asarray"
        )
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
    execution = Execution(template, cluster, None, tile)
    _warn(template.warnings)
    coordinator = _carry_out(execution, None)
    number = coordinator.history.bound[template.outputs["output"]]
    grid = execution.layout.grid(template.outputs["output"])
    holders: dict[Index, tuple[str, ...]] = dict.fromkeys(np.ndindex(grid.counts), ())
    for node, held in coordinator.holdings.items():
        for layer, row, column in held[number].tolist() if number in held else ():
            if layer == WHOLE:
                first = coordinator.inventory.holder(TileKey(number, WHOLE, row, column)) == node
                known = holders[row, column]
                holders[row, column] = (node, *known) if first else (*known, node)
    facts = matrix.shape, matrix.dtype, matrix.node.density
    source = Persisted(execution.name, number, grid, holders, *facts)
    HOMES[source] = execution.cluster
    leaf = Input(None, source, row_labels=matrix.row_labels, column_labels=matrix.column_labels)
    return Matrix.from_leaf(leaf, matrix.shape, matrix.dtype)


def unpersist(matrix: Matrix) -> None:
    leaf = matrix.node.op
    if isinstance(leaf, Input) and isinstance(leaf.source, Persisted) and leaf.source in HOMES:
        HOMES.pop(leaf.source).release(leaf.source.run)
