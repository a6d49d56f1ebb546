"""`run`: a program on a cluster, with its work directory and its outputs."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from typing import Any

from cumulon.delivering import Delivery
from cumulon.language.program import Program, compile_for, template_of
from cumulon.plans.plan import Plan
from cumulon.reports.progress import progress_bar
from cumulon.result import Result
from cumulon.runtime.cluster import Cluster, Rented
from cumulon.runtime.coordinator import Coordinator
from cumulon.runtime.execution import Execution
from cumulon.runtime.outputs import Outputs, open_outputs
from cumulon.runtime.preparation import find_plan, require_data, store_policy
from cumulon.runtime.replay import Replay
from cumulon.runtime.staging import (
    glimpsed_workdir,
    staged_outputs,
    staged_workdir,
)
from cumulon.runtime.workdir import Manifest, Workdir, open_workdir, unfinished_run
from cumulon.tiles.errors import BadValueError, warn
from cumulon.tiles.files import PathLike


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
        delivery = Delivery(program, template, saved, format)
        policy = store_policy(io_policy, storage_primaries, plan)
        execution = Execution(template, cluster, plan, tile, hit_at, policy, replay)
        warn(*template.warnings)
        outputs = stack.enter_context(open_outputs(execution.layout, delivery.wanted))

        @cache
        def opened_workdir() -> Workdir:
            folder = work.folder or f"cumulon-stopped-{execution.name[:8]}"
            manifest = Manifest(*identity or program.identity(), execution.as_plan())
            return stack.enter_context(open_workdir(folder, manifest, work.remote))

        kept_in = None if workdir is None else opened_workdir()
        coordinator = carry_out(execution, outputs, kept_in, opened_workdir)
        arrays = outputs.finish()
    values = delivery.values(arrays, out)
    stats: dict[str, Any] = {"seconds": time.perf_counter() - started, "jobs": len(template.jobs)}
    stats |= asdict(coordinator.counts) | {
        "outputs": delivery.shown_paths,
        "resumed": bool(earlier),
    }
    stats |= execution.times(coordinator)
    stats["warnings"] = [*template.warnings, *_unconverged(coordinator)]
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
    warn(*_unconverged(coordinator))
    return coordinator


def _unconverged(coordinator: Coordinator) -> list[str]:
    stopped = sorted(coordinator.history.unconverged)
    return [f"{origin}: the loop did not converge; it stopped at max_iter" for origin in stopped]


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
        Delivery(program, program.template, saved, format)
    with glimpsed_workdir(workdir) as work:
        identity = None if workdir is None else program.identity()
        return unfinished_run(work.folder, resume, identity, work.remote)
