"""The report of a run that failed or was interrupted."""

import shlex
from datetime import datetime
from typing import Any

from cumulon.api.kept_work import KeptWork
from cumulon.api.report_file import ReportRequest
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize
from cumulon.reports.runs.record import RunRecord, Stop
from cumulon.runtime.scheduler.timeline import Timeline
from cumulon.tiles.errors import CumulonError, RunError
from cumulon.tiles.io.locations import without_credentials


def stop_page(
    kept: KeptWork, error: BaseException, report: ReportRequest, options: dict[str, Any]
) -> str:
    """`options` are the keywords of `run`."""
    from cumulon.reports.runs.page import render

    record, stats = kept.describe() if kept.describe else _before_start(options["plan"])
    if kept.bill:
        stats["bill"] = kept.bill
    if kept.outputs is not None:
        # Only the clearing up was cut short.
        return render(record, stats, report.name)
    text, command = kept.advice(report.arguments, options["out"])
    # The page is for passing on.
    command = command and shlex.join(map(without_credentials, shlex.split(command)))
    is_resumable = bool(kept.workdir and kept.tile_bytes != 0)
    stop = Stop(_cause(error), kept.share_done, text, command, is_resumable, kept.fate_of_nodes)
    return render(record, stats, report.name, stop)


def _cause(error: BaseException) -> str | None:
    if isinstance(error, KeyboardInterrupt):
        # Clearing up after a failure takes long enough to be interrupted.
        earlier = error.__context__
        return _cause(earlier) if isinstance(earlier, RunError | KeyboardInterrupt) else None
    return without_credentials(str(error) if isinstance(error, CumulonError) else repr(error))


def _before_start(plan: Plan | None) -> tuple[RunRecord, dict[str, Any]]:
    """Nodes were rented, but no work began."""
    record = RunRecord(
        ended=datetime.now().astimezone(),
        venue="rented",
        size=ClusterSize(0, 0),
        outputs=[],
        timeline=Timeline(0),
        jobs=[],
        forecast=plan.forecast if plan else None,
        planned_size=plan.size if plan else None,
        is_as_planned=False,
        deadline_hours=None,
        had_earlier_run=False,
        replay_items=None,
    )
    return record, {"seconds": 0, "resumed": False, "warnings": []}
