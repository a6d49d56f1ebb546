"""How matrices, programs, plans, advice and results show themselves in a notebook."""

from typing import Any

from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Layout
from cumulon.plans.plan import Plan
from cumulon.reports import wording
from cumulon.reports.html import html_template
from cumulon.reports.job_list import job_formula
from cumulon.tiles.grid import Grid
from cumulon.tiles.units import (
    format_bytes,
    format_count,
    format_dollars,
    format_flops,
    format_hours,
    format_shape,
)

MAX_JOBS, MAX_LINES = 40, 24
LONG_SIDE_PIXELS, SHORT_SIDE_PIXELS = 140, 12

Rows = list[tuple[str, str]]


def matrix_html(facts: Rows, grid: Grid | None) -> str:
    if grid is None or not all(grid.shape):
        return str(_macros().matrix(facts, None))
    # A square root keeps a thin matrix visible.
    scale = LONG_SIDE_PIXELS / max(grid.shape) ** 0.5
    height, width = (max(scale * length**0.5, SHORT_SIDE_PIXELS) for length in grid.shape)
    down, across = (
        [round(pixels * cut / cuts[-1], 1) for cut in cuts[1 : -1 : len(cuts) // MAX_LINES + 1]]
        for pixels, cuts in zip((height, width), grid, strict=True)
    )
    picture = {"height": round(height), "width": round(width), "down": down, "across": across}
    tiles = "Tiles on this computer", format_shape(grid.counts)
    return str(_macros().matrix([*facts, tiles], picture))


def program_html(template: Template) -> str:
    title = f"{format_count(len(template.jobs), 'job')}, {format_flops(template.flops)}"
    return str(_macros().program(title, _job_graph(template), len(template.jobs)))


def plan_html(plan: Plan) -> str:
    spot = (
        f"{plan.transient} of {plan.transient_machine or plan.machine}"
        if plan.transient
        else "None"
    )
    facts = [
        ("Program", plan.program),
        ("Primary nodes", f"{plan.primary} of {plan.machine}"),
        (
            "Transient nodes",
            spot + ("" if plan.bid is None else f", at {format_dollars(plan.bid)}"),
        ),
    ]
    if forecast := plan.forecast:
        facts += [
            ("Expected", f"{format_dollars(forecast.cost)} and {format_hours(forecast.hours)}")
        ]
    jobs = [
        {"label": format_count(split.tasks, "task"), "reads": [], "is_synced": number in plan.syncs}
        for number, split in enumerate(plan.splits[:MAX_JOBS], 1)
    ]
    return str(_macros().plan(facts, jobs, len(plan.splits)))


def advice_html(advice: Recommendation) -> str:
    from cumulon.reports.charts import heatmaps, plots
    from cumulon.reports.charts.figures import data_url

    layout: Layout = advice.workload.layout
    figures = {"Expected cost by bid and nodes": heatmaps.cost_heatmap(advice)}
    if advice.spot:
        figures["The distribution of the cost"] = plots.cost_distribution(advice, advice.spot)
    return str(
        _macros().advice(
            [wording.headline(advice), wording.request(advice), advice.reason],
            wording.comparison(advice),
            advice.warnings,
            {name: data_url(figure) for name, figure in figures.items()},
            _job_graph(layout.template, advice.syncs),
            len(layout.template.jobs),
            f"{wording.provenance(advice)} {wording.LEFT_OUT}",
        )
    )


def result_html(outputs: dict[str, Any], stats: dict[str, Any]) -> str:
    facts = [
        (name, f"{format_shape(value.shape)}, {value.dtype} {stats['outputs'].get(name, '')}")
        for name, value in outputs.items()
    ]
    facts += [
        ("Time", f"{stats['seconds']:.3g} s, through {format_count(stats['hits'], 'hit')}"),
        (
            "Tiles",
            f"{stats['tiles_written']:,} written, {stats['tiles_recomputed']:,} of them again",
        ),
        (
            "Moved between the stores",
            format_bytes(stats["bytes_to_primary"] + stats["bytes_to_transient"]),
        ),
        *([("Bill", format_dollars(stats["bill"]["cost"]))] if "bill" in stats else []),
    ]
    times = stats["job_times"][:MAX_JOBS]
    longest = max(
        (job[key] for job in times for key in ("seconds", "predicted_seconds")), default=0
    )
    return str(_macros().result(facts, times, longest or 1))


def _job_graph(template: Template, syncs: list[int] | None = None) -> list[dict[str, Any]]:
    jobs = []
    first = {
        v: m for loop in template.loops for v, m in zip(loop.variables, loop.initial, strict=True)
    }
    for job in template.jobs[:MAX_JOBS]:
        # A loop's variable names its first value, and then each following one.
        read = {names.get(m, m) for m in job.reads for names in (first, template.aliases)}
        makers = map(template.producer, sorted(read))
        label = f"{template.matrices[job.output].name} = {job_formula(template, job)}"
        jobs.append(
            {
                "label": label + f", {job.runs:,} times" * (job.runs > 1),
                "reads": [maker.number for maker in makers if maker and maker.number <= MAX_JOBS],
                "is_synced": job.number in (syncs or ()),
            }
        )
    return jobs


def _macros() -> Any:
    return html_template("cumulon.reports", "notebook").module
