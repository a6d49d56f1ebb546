"""report.html: a plan as one page, which holds its charts and needs no network."""

from collections.abc import Sequence
from typing import Any

from cumulon.optimizer.search.alternatives import Alternative
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf
from cumulon.reports import wording
from cumulon.reports.assumptions import all_assumptions
from cumulon.reports.commands import Commands
from cumulon.reports.html import html_template
from cumulon.reports.job_list import (
    JOB_COLUMNS,
    SPLIT_LEGEND,
    describe_layout,
    describe_loop,
    job_cells,
)
from cumulon.reports.plan_page import charts, maps, prose
from cumulon.tiles.io.files import PathLike, replacing
from cumulon.tiles.units import SECONDS_PER_HOUR, format_hours


def write_report(
    advice: Recommendation,
    alternatives: Sequence[Alternative],
    what_ifs: Sequence[WhatIf],
    commands: Commands,
    path: PathLike,
) -> None:
    columns = wording.comparison_columns(advice)
    total, *items = wording.bill_rows(advice)
    bill = [(name.removeprefix("  of ").capitalize(), *costs) for name, *costs in items]
    page = html_template(__name__, "page").render(
        has_charts=True,
        advice=advice,
        commands=commands,
        program=prose.program_name(advice, commands),
        summary=prose.summary(advice),
        bill=[columns, *bill, total],
        cluster=[columns, *wording.cluster_rows(advice)],
        request=wording.request(advice),
        risks=[columns, *wording.risk_rows(advice)],
        outcomes=prose.outcome_rows(advice),
        cost_chart=charts.cost_distribution(advice),
        time_chart=charts.time_distribution(advice),
        alternatives=[wording.ALTERNATIVE_COLUMNS, *wording.alternatives(advice, alternatives)],
        alternatives_note=prose.alternatives_note(advice, alternatives),
        frontier=prose.frontier_rows(advice, commands),
        frontier_note=prose.frontier_note(advice),
        frontier_chart=charts.frontier(advice),
        map=maps.describe_map(advice, commands),
        limit=wording.limit(advice),
        what_ifs=[wording.WHAT_IF_COLUMNS, *wording.what_ifs(advice, what_ifs)],
        what_ifs_note=prose.what_ifs_note(advice),
        hit_note=prose.hit_note(advice),
        hit_chart=advice.examined and charts.cost_by_hit_time(advice, advice.examined),
        assumptions=all_assumptions(advice),
        words=prose.WORDS,
        **_jobs(advice),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _jobs(advice: Recommendation) -> dict[str, Any]:
    workload = advice.workload
    facts = describe_layout(workload.layout, workload.task_bytes, advice.syncs)
    syncing = (
        workload.synced([advice.spot.cell.syncs if advice.spot else ()])[:, 0] * workload.sync_hours
    )
    hours, sync_hours = workload.by_job(workload.full_hours), workload.by_job(syncing)
    rows = [
        [
            *job_cells(job),
            _job_time(hours[at]),
            _job_time(sync_hours[at]) if job["sync"] else "",
        ]
        for at, job in enumerate(facts["jobs"])
    ]
    return {
        "jobs": [[*JOB_COLUMNS, "Time", "Sync"], *rows],
        "split_legend": SPLIT_LEGEND,
        "rewrites": facts["rewrites"],
        "loops": map(describe_loop, facts["loops"]),
    }


def _job_time(hours: float) -> str:
    """A sync of "0 s" would read as no sync."""
    return "<1 s" if hours * SECONDS_PER_HOUR < 1 else format_hours(hours)
