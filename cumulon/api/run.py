"""`run`: a program on a cluster, with its work directory and its outputs."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from cumulon.api.delivery import Delivery
from cumulon.api.result import Result
from cumulon.language.program import Program, compile_for, template_of
from cumulon.plans.plan import Plan
from cumulon.reports.text.progress import progress_bar
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.cluster import Cluster, Rented
from cumulon.runtime.durable.manifest import Identity, Manifest
from cumulon.runtime.durable.workdir import Workdir, claim_workdir
from cumulon.runtime.durable.workdir_places import OWN_FOLDER
from cumulon.runtime.execute import Execution
from cumulon.runtime.outputs import Outputs, open_outputs
from cumulon.runtime.preparation import find_plan, require_data, store_policy
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.errors import BadValueError, FileError, warn
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.outputs.replaceable import changes_input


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
    overwrite: bool = False,
) -> Result:
    """Run a program on `cluster`, or inside this process.

    `plan` gives the syncs and the tiling, and `tile` forces square tiles. `hit_at` is a drill: it
    kills the transient nodes once that share of the tasks is done. With `out`, each output is
    saved in that folder, as NAME.npy or, if sparse, NAME.npz unless `format` says otherwise, and
    comes back as a lazy matrix. Only with `overwrite` may an output replace an input, a read-only
    file or a folder that cumulon did not write. With `workdir`, the primary store is kept in that
    folder, and `resume` goes on from what an unfinished run has left there. Both may be URLs.
    `io_policy` and `storage_primaries` override how the plan uses the two stores. `replay` drives
    the cluster's transient nodes from a history.
    """
    started = time.perf_counter()
    require_data(template_of(program))
    replay = replay if replay is None or isinstance(replay, Replay) else Replay(replay)
    delivery = Delivery(program, out, format, overwrite)
    # The work directory is cleared last, once the outputs are safe.
    with ExitStack() as stack:
        claimed = stack.enter_context(_claim(program, workdir, resume, out))
        if earlier := claimed.earlier if claimed else None:
            plan, tile = earlier.continued_by(find_plan(plan)), None
        template, plan = compile_for(program, find_plan(plan))
        if earlier and plan is None:
            raise BadValueError(f"the work directory {workdir} was made for other jobs; remove it")
        policy = store_policy(io_policy, storage_primaries, plan)
        execution = Execution(template, cluster, plan, tile, hit_at, policy, replay)

        @cache
        def begun_workdir() -> Workdir:
            stopped = f"cumulon-stopped-{execution.name[:8]}"
            used = claimed or stack.enter_context(claim_workdir(stopped, _identity(program), False))
            used.begin(execution.as_plan())
            return used

        with open_outputs(execution.layout, delivery.wanted, delivery.folder) as outputs:
            kept_in = begun_workdir() if claimed else None
            coordinator = carry_out(execution, outputs, kept_in, begun_workdir)
            values = delivery.finish(outputs)
    stats: dict[str, Any] = {"seconds": time.perf_counter() - started, "jobs": len(template.jobs)}
    stats |= asdict(coordinator.counts) | {
        "outputs": delivery.shown_paths,
        "resumed": bool(earlier),
    }
    stats |= execution.times(coordinator)
    stats["warnings"] = _warnings_from_values(coordinator)
    stats |= {"bill": cluster.bill()} if isinstance(cluster, Rented) else {}
    return Result(values, stats)


def carry_out(
    execution: Execution,
    outputs: Outputs | None,
    workdir: Workdir | None = None,
    workdir_for_a_stop: Callable[[], Workdir] | None = None,
) -> Coordinator:
    with progress_bar("Running") as on_progress:
        coordinator = execution.carry_out(outputs, on_progress, workdir, workdir_for_a_stop)
    warn(*_warnings_from_values(coordinator))
    return coordinator


def _warnings_from_values(coordinator: Coordinator) -> list[str]:
    history, stopped = coordinator.history, "the loop did not converge; it stopped at max_iter"
    return sorted(history.warnings | {f"{origin}: {stopped}" for origin in history.unconverged})


def check_places(
    program: Program,
    out: PathLike | None,
    format: str | None,
    workdir: PathLike | None,
    resume: bool,
    overwrite: bool = False,
) -> Manifest | None:
    """Refuses what `run` would of its data and folders. Returns the run to go on with."""
    require_data(program.template)
    Delivery(program, out, format, overwrite)
    with _claim(program, workdir, resume, out) as claimed:
        return claimed.earlier if claimed else None


def _claim(
    program: Program, workdir: PathLike | None, resume: bool, out: PathLike | None
) -> AbstractContextManager[Workdir | None]:
    if workdir is None:
        if resume:
            raise BadValueError("resuming needs the work directory: give workdir= or --workdir")
        return nullcontext()
    for loaded in program.loaded_paths:
        if changes_input(f"{str(workdir).rstrip('/')}/{OWN_FOLDER}", loaded):
            raise FileError(f"the work directory is inside the input {loaded}; choose another")
    holds_outputs = out is not None and Path(str(out)).resolve().is_relative_to(
        Path(str(workdir)).resolve()
    )
    return claim_workdir(workdir, _identity(program), resume, holds_outputs)


def _identity(program: Program) -> Identity:
    return Identity(program.recipe(), program.sources)
