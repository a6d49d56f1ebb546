"""report.html: one file, with its pictures inside it and no script."""

from cumulon.optimizer.search.alternatives import Alternative
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf
from cumulon.reports import wording
from cumulon.reports.assumptions import all_assumptions
from cumulon.reports.charts import heatmaps, plots
from cumulon.reports.charts.figures import data_url
from cumulon.reports.html import html_template
from cumulon.reports.job_list import (
    JOB_COLUMNS,
    SPLIT_LEGEND,
    describe_layout,
    describe_loop,
    job_cells,
)
from cumulon.tiles.io.files import PathLike, replacing
from cumulon.tiles.units import format_hours


def write_report(
    advice: Recommendation,
    alternatives: list[Alternative],
    what_ifs: list[WhatIf],
    command: str,
    path: PathLike,
) -> None:
    workload, examined = advice.workload, advice.examined
    facts = describe_layout(workload.layout, workload.task_bytes, advice.syncs)
    syncing = (
        workload.synced([advice.spot.cell.syncs if advice.spot else ()])[:, 0] * workload.sync_hours
    )
    hours, sync_hours = workload.by_job(workload.full_hours), workload.by_job(syncing)
    jobs = [
        {
            "cells": [*job_cells(job), format_hours(hours[at])],
            "sync": format_hours(sync_hours[at]) if job["sync"] else None,
        }
        for at, job in enumerate(facts["jobs"])
    ]
    page = html_template("cumulon.reports", "report").render(
        advice=advice,
        headline=wording.headline(advice),
        axes_name=wording.axes_name(advice),
        request=wording.request(advice),
        comparison=wording.comparison(advice),
        assumptions=all_assumptions(advice),
        cost_heatmap=data_url(heatmaps.cost_heatmap(advice)),
        risk_heatmap=data_url(heatmaps.risk_heatmap(advice)),
        cost_distribution=examined and data_url(plots.cost_distribution(advice, examined)),
        cost_by_hit_time=examined and data_url(plots.cost_by_hit_time(advice, examined)),
        frontier_plot=data_url(plots.frontier(advice)),
        frontier=[wording.FRONTIER_COLUMNS, *wording.frontier(advice)],
        what_ifs=[wording.WHAT_IF_COLUMNS, *wording.what_ifs(advice, what_ifs)],
        limit=wording.limit(advice),
        alternatives=[wording.ALTERNATIVE_COLUMNS, *wording.alternatives(advice, alternatives)],
        command=command,
        job_columns=[*JOB_COLUMNS, "Time"],
        jobs=jobs,
        split_legend=SPLIT_LEGEND,
        rewrites=facts["rewrites"],
        loops=map(describe_loop, facts["loops"]),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
