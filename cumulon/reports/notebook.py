"""How matrices, programs, recommendations and results show themselves in a notebook."""

from collections.abc import Collection
from typing import Any

from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.plans.html import MAX_DRAWN_JOBS, DrawnJob, facts_table, job_graph
from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.lowering.compiler import compile_graph
from cumulon.plans.lowering.estimates import estimated_density
from cumulon.plans.lowering.template import Template
from cumulon.plans.resources import ClusterSize
from cumulon.reports import wording
from cumulon.reports.assumptions import chief_assumptions
from cumulon.reports.html import html_template
from cumulon.reports.job_list import job_formula
from cumulon.runtime import host
from cumulon.runtime.preparation import choose_layout
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.grid import Grid
from cumulon.tiles.sparse import stored_bytes
from cumulon.tiles.units import (
    format_bytes,
    format_count,
    format_dollars,
    format_flops,
    format_shape,
)

MAX_LINES = 24
LONG_SIDE_PIXELS, SHORT_SIDE_PIXELS = 140, 12
MAX_LAID_OUT_EXPRESSIONS = 300
"""A larger graph would keep the cell waiting for its tile grid."""


def matrix_html(expression: Expression, shape: tuple[int, ...]) -> str:
    density = estimated_density(expression)
    stored = "Dense" if density is None else f"Sparse, density {density:.3g}"
    facts = [
        ("cumulon.Matrix", f"{format_shape(shape)}, {expression.dtype}"),
        (stored, format_bytes(stored_bytes(expression.shape, expression.dtype, density))),
    ]
    grid = _local_grid(expression)
    if grid is None or not all(grid.shape):
        return str(_macros().matrix(facts_table(facts), None))
    # A square root keeps a thin matrix visible.
    scale = LONG_SIDE_PIXELS / max(grid.shape) ** 0.5
    height, width = (max(scale * length**0.5, SHORT_SIDE_PIXELS) for length in grid.shape)
    down, across = (
        [round(pixels * cut / cuts[-1], 1) for cut in cuts[1 : -1 : len(cuts) // MAX_LINES + 1]]
        for pixels, cuts in zip((height, width), grid, strict=True)
    )
    picture = {"height": round(height), "width": round(width), "down": down, "across": across}
    tiles = "Tiles on this computer", format_shape(grid.counts)
    return str(_macros().matrix(facts_table([*facts, tiles]), picture))


def _local_grid(expression: Expression) -> Grid | None:
    """The tiles that a run on this computer would use, or None if that is slow or fails."""
    if len(all_expressions([expression])) > MAX_LAID_OUT_EXPRESSIONS:
        return None
    size = ClusterSize(1, 0)
    try:
        template = compile_graph({"output": expression}, True, ())
        layout = choose_layout(template, host.node_machine(size), size, None, None).layout
    except CumulonError:
        return None
    return layout.grid(template.outputs["output"])


def program_html(template: Template) -> str:
    title = f"{format_count(len(template.jobs), 'job')}, {format_flops(template.flops)}"
    return f"<p><b>cumulon.Program</b>: {title}</p>{_job_graph(template)}"


def advice_html(advice: Recommendation) -> str:
    from cumulon.reports.charts import heatmaps, plots
    from cumulon.reports.charts.figures import data_url

    figures = {"Expected cost by bid and nodes": heatmaps.cost_heatmap(advice)}
    if advice.spot:
        figures["The distribution of the cost"] = plots.cost_distribution(advice)
    return str(
        _macros().advice(
            [
                wording.headline(advice),
                wording.request(advice),
                wording.limit(advice),
                advice.reason,
            ],
            wording.comparison_columns(advice),
            wording.comparison(advice),
            advice.warnings,
            {name: data_url(figure) for name, figure in figures.items()},
            _job_graph(advice.workload.layout.template, advice.syncs),
            " ".join(chief_assumptions(advice)),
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
    ]
    if "bill" in stats:
        facts.append(("Bill", format_dollars(stats["bill"]["cost"])))
    times = stats["job_times"][:MAX_DRAWN_JOBS]
    longest = max(
        (job[key] for job in times for key in ("seconds", "predicted_seconds")), default=0
    )
    return str(_macros().result(facts_table(facts), times, longest or 1))


def _job_graph(template: Template, syncs: Collection[int] = ()) -> str:
    jobs = []
    first = {
        v: m for loop in template.loops for v, m in zip(loop.variables, loop.initial, strict=True)
    }
    for job in template.jobs[:MAX_DRAWN_JOBS]:
        # A loop's variable names its first value, and then each following one.
        read = {names.get(m, m) for m in job.reads for names in (first, template.aliases)}
        makers = map(template.producer, sorted(read))
        label = f"{template.matrices[job.output].name} = {job_formula(template, job)}"
        if job.runs > 1:
            label += f", {job.runs:,} times"
        reads = [maker.number for maker in makers if maker and maker.number <= MAX_DRAWN_JOBS]
        jobs.append(DrawnJob(label, reads, job.number in syncs))
    return job_graph(jobs, len(template.jobs))


def _macros() -> Any:
    return html_template("cumulon.reports", "notebook").module
