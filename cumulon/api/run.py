"""`run`: a program on a cluster, with its work directory and its outputs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from cumulon.api.delivery import Delivery
from cumulon.api.kept_work import kept_work
from cumulon.api.result import Result
from cumulon.language.program import Program, compile_for, template_of
from cumulon.optimizer.markets.histories.folders import Paths
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize
from cumulon.reports.runs.record import RunRecord, Venue, slowest_jobs
from cumulon.reports.text.progress import progress_bar
from cumulon.reports.text.run_status import status_line
from cumulon.runtime.autoscale.budget_guard import how_to_resume
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.backends.in_process import InProcessCluster
from cumulon.runtime.cluster import Cluster, Rented, Resizable
from cumulon.runtime.durable.manifest import Manifest, RunIdentity
from cumulon.runtime.durable.workdir import Workdir, claim_workdir, workdir_beside
from cumulon.runtime.durable.workdir_storage import OWN_FOLDER
from cumulon.runtime.execute import Execution
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.runtime.outputs import Outputs, open_outputs
from cumulon.runtime.preparation import find_plan, require_data, store_policy
from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.io.traffic import TrafficMeter
from cumulon.tiles.outputs.replaceable import changes_input

_NO_WORKDIR = "resuming needs the work directory: give workdir= or --workdir"
_WORK_IS_KEPT = "The work so far is kept in {}. Go on by --resume or resume=True, or remove it."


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
    replay: Replay | Paths | None = None,
    overwrite: bool = False,
    store: str | None = None,
) -> Result:
    """Run a program.

    Parameters
    ----------
    program : Program
        The matrices to compute.
    cluster : Cluster, optional
        Where to run. By default, in threads of this process.
    plan : Plan or path, optional
        Gives the tiling and the syncs.
    tile : int, optional
        Force square tiles of this side.
    hit_at : float, optional
        For a drill: kill the transient nodes once this share of the tasks is done.
    out : path or URL, optional
        Save each output in this folder, as NAME.npy or, if it is sparse, NAME.npz.
    format : str, optional
        Another format for the saved outputs, such as "parquet".
    workdir : path or URL, optional
        Keep the tiles that the run still needs in this folder too, so that it can be resumed.
        With the store "bucket", the default is a folder beside `out`, or else a temporary one.
    resume : bool
        Continue the unfinished run in `workdir`, if there is one.
    io_policy : str, optional
        Overrides where the plan has transient nodes write, and whether reads are cached.
    storage_primaries : bool, optional
        Overrides whether the plan's primary nodes only store, and leave the computing to others.
    replay : Replay, path or list of paths, optional
        Kill and start the transient nodes as a recorded market would have.
    overwrite : bool
        Let an output replace an input, a read-only file or a folder that cumulon did not write.
    store : {"nodes", "bucket"}, optional
        Where tiles are safe from a hit: on the primary nodes, or in the work directory. By default
        as the plan says, or else on the primary nodes if the cluster has any.

    Returns
    -------
    Result
        The outputs by name: arrays, or with `out` lazy matrices over the files.

    Examples
    --------
    >>> A = cm.asarray([[1, 2], [3, 4]])
    >>> cm.run(cm.Program(Y=A @ A))["Y"]
    array([[ 7, 10],
           [15, 22]])
    """
    if replay is not None and not isinstance(replay, Replay):
        replay = Replay(replay)
    save = SaveOptions(out, format, overwrite, workdir, resume)
    options = RunOptions(find_plan(plan), tile, io_policy, storage_primaries, hit_at, replay, save)
    return run_with(program, cluster, replace(options, store=store))


def run_with(program: Program, cluster: Cluster | None, options: RunOptions) -> Result:
    started, kept = time.perf_counter(), kept_work()
    meter = TrafficMeter(cluster.meter_traffic if isinstance(cluster, Rented) else None)
    require_data(template_of(program))
    size = cluster.size if isinstance(cluster, Cluster) else ClusterSize(1, 0)
    uses_bucket = store_policy(options, size).uses_bucket
    with meter.counting():
        delivery = Delivery(program, options.save)
    # The work directory is cleared last, once the outputs are safe.
    with meter.counting(), _claim_workdir(program, options.save, uses_bucket) as workdir:
        if earlier := workdir.earlier if workdir else None:
            options = replace(options, plan=earlier.continued_by(options.plan), tile=None)
        template, plan = compile_for(program, options.plan, stacklevel=4)
        if workdir and earlier and plan is None:
            raise BadValueError(
                f"the work directory {workdir.shown} was made for other jobs; remove it"
            )
        options = replace(options, plan=plan)
        execution = Execution(template, cluster, options, identity_of(program), workdir)
        task_bytes = execution.cluster.machine.task_memory_bytes
        layout, folder = execution.layout, delivery.folder

        def describe() -> tuple[RunRecord, dict[str, Any]]:
            coordinator = execution.monitor.stop()
            stats: dict[str, Any] = {
                "seconds": time.perf_counter() - started,
                "jobs": len(layout.template.jobs),
                "outputs": delivery.shown_paths,
                "resumed": bool(earlier),
            }
            stats |= execution.stats(coordinator)
            return _record(
                execution, options, size, list(program.outputs), stats, coordinator.done
            ), stats

        with open_outputs(layout, delivery.wanted, folder, task_bytes) as outputs:
            with progress_bar("Running", lambda: status_line(execution.monitor.status())) as show:

                def on_progress(share: float) -> None:
                    kept.share_done, kept.describe = share, describe
                    show(share)

                _execute(execution, outputs, on_progress)
            values = delivery.finish(outputs)
            kept.outputs = delivery.shown_paths
    execution.totals.count_saved(delivery.shown_paths.values())
    record, stats = describe()
    return Result(values, stats | execution.totals.stats(meter.take()), record)


def _execute(execution: Execution, outputs: Outputs, on_progress: Callable[[float], None]) -> None:
    try:
        execution.run(outputs, on_progress)
    except BaseException as error:
        if workdir := execution.emergency_workdir:
            _note_kept_work(workdir, error, is_asked_for=True, is_emergency=True)
        raise


def _record(
    execution: Execution,
    options: RunOptions,
    size: ClusterSize,
    outputs: list[str],
    stats: dict[str, Any],
    is_done: bool,
) -> RunRecord:
    plan, rental, replay_items = options.plan, execution.monitor.rental, execution.replay_items
    if options.replay and rental and not replay_items:
        replay_items = rental.bill_items()
    job_times = [times for times in stats["job_times"] if is_done or times["seconds"]]
    return RunRecord(
        ended=datetime.now().astimezone(),
        venue=_venue(execution.cluster, options),
        size=size,
        outputs=outputs,
        timeline=execution.monitor.timeline,
        jobs=slowest_jobs(execution.layout.template, job_times),
        forecast=plan.forecast if plan else None,
        planned_size=plan.size if plan else None,
        is_as_planned=bool(plan and _is_as_planned(plan, size, options)),
        deadline_hours=rental.deadline_hours if rental else None,
        had_earlier_run=bool(rental and rental.had_earlier_run),
        replay_items=replay_items,
    )


def _is_as_planned(plan: Plan, size: ClusterSize, options: RunOptions) -> bool:
    bid = options.replay.bid if options.replay else None
    return size == plan.size and bid in (None, plan.bid) and options.store in (None, plan.store)


def _venue(cluster: Cluster, options: RunOptions) -> Venue:
    if options.replay:
        return "replay"
    if isinstance(cluster, Rented):
        return "rented"
    return "local" if isinstance(cluster, InProcessCluster | Resizable) else "attached"


def check_data_and_folders(
    program: Program, save: SaveOptions, uses_bucket: bool = False
) -> Manifest | None:
    """Check a run's data and folders before any node starts. Returns the run to resume, if any."""
    require_data(program.template)
    Delivery(program, save)
    with _claim_workdir(program, save, uses_bucket) as workdir:
        return workdir.earlier if workdir else None


def identity_of(program: Program) -> RunIdentity:
    return RunIdentity(program.template, [matrix.node for matrix in program.outputs.values()])


@contextmanager
def _claim_workdir(
    program: Program, save: SaveOptions, uses_bucket: bool
) -> Iterator[Workdir | None]:
    place = save.workdir
    if place is None and save.out is not None and (uses_bucket or save.resume):
        place = workdir_beside(save.out)
    if place is None:
        if save.resume:
            raise BadValueError(_NO_WORKDIR)
        yield None
        return
    for loaded in program.loaded_paths:
        if changes_input(f"{str(place).rstrip('/')}/{OWN_FOLDER}", loaded):
            raise FileError(f"the work directory is inside the input {loaded}; choose another")
    out = None if save.out is None else Path(str(save.out)).resolve()
    holds_outputs = out is not None and out.is_relative_to(Path(str(place)).resolve())
    with claim_workdir(place, identity_of(program), save.resume, holds_outputs) as workdir:
        if save.workdir is None and not (uses_bucket or workdir.earlier):
            raise BadValueError(_NO_WORKDIR)
        kept = kept_work()
        kept.had_workdir, kept.workdir = True, workdir.shown if workdir.earlier else None
        try:
            yield workdir
        except BaseException as error:
            if workdir.has_begun:
                _note_kept_work(workdir, error, is_asked_for=save.workdir is not None)
            raise


def _note_kept_work(
    workdir: Workdir, error: BaseException, is_asked_for: bool, is_emergency: bool = False
) -> None:
    kept = kept_work()
    kept.workdir, kept.is_emergency = workdir.shown, is_emergency
    with suppress(FileError):
        kept.tile_bytes = nbytes = workdir.tile_bytes
        is_told = kept.is_told_by_caller and isinstance(error, KeyboardInterrupt)
        if not (nbytes or is_asked_for):
            # A folder that the user did not ask for stays only if it is worth resuming.
            workdir.clear()
            kept.workdir = None
        elif nbytes and not (is_told or workdir.shown in str(error)):
            note = _WORK_IS_KEPT.format(workdir.shown)
            error.add_note(
                f"To keep its work, {how_to_resume(workdir)}." if kept.is_emergency else note
            )
