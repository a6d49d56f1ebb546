"""A layout's jobs as plain values, for `explain` and for the report."""

from collections.abc import Collection, Sequence
from typing import Any

from cumulon.plans.ir.leaves import Generated
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Read
from cumulon.plans.lowering.template import LoopEnd, Template
from cumulon.plans.physical.layout import Layout
from cumulon.tiles.units import format_bytes, format_count, format_flops, format_shape

MAX_FORMULA_LENGTH = 100
JOB_COLUMNS = ("Job", "Computes", "Shape", "Tile", "Split", "Read factors", "Flops", "Task memory")
SPLIT_LEGEND = (
    "Split: groups of rows x columns x inner dimension; each combination is a task. "
    "Read factor: how many tasks read each tile."
)


def describe_layout(
    layout: Layout, task_bytes: Sequence[float], syncs: Collection[int]
) -> dict[str, Any]:
    # SymPy takes half a second to import, and most commands show no formula.
    from cumulon.reports.formulas import Formulas

    template = layout.template
    names = [matrix.name for matrix in template.matrices]
    formulas = Formulas(template)
    jobs = [
        {
            "number": job.number,
            "output": names[job.output],
            "formula": job_formula(template, job),
            "origin": template.matrices[job.output].origin,
            "shape": list(job.shape),
            "dtype": template.matrices[job.output].dtype.name,
            "tile": [layout.tiling.edge(length) for length in job.shape],
            "split": split._asdict(),
            "tasks": split.tasks,
            "read_factors": {names[m]: _rounded(factor) for m, factor in factors.items()},
            "density": template.matrices[job.output].density,
            "shape_formula": formulas.shape(job),
            "flops": job.flops,
            "flops_formula": formulas.flops(job),
            "runs": job.runs,
            "on_primary": job.on_primary,
            "task_memory_bytes": round(nbytes),
            "sync": job.number in syncs,
        }
        for job, split, factors, nbytes in zip(
            template.jobs, layout.splits, layout.read_factors, task_bytes, strict=True
        )
    ]
    return {
        "jobs": jobs,
        "flops": template.flops,
        "flops_formula": formulas.total_flops(),
        "symbols": formulas.values(),
        "loops": _loops(template),
        "rewrites": list(template.rewrites),
        "warnings": [],
    }


def job_cells(job: dict[str, Any]) -> list[str]:
    """The table row, under `JOB_COLUMNS`, of one job of `describe_layout`."""
    return [
        str(job["number"]),
        f"{job['output']} = {job['formula']}",
        format_shape(job["shape"])
        + (f", density {job['density']:.2g}" if job["density"] is not None else ""),
        format_shape(job["tile"]),
        format_shape(tuple(job["split"].values())),
        ", ".join(f"{name}: {factor}" for name, factor in job["read_factors"].items()),
        (f"{job['runs']:,} x " if job["runs"] > 1 else "") + format_flops(job["flops"]),
        format_bytes(job["task_memory_bytes"]),
    ]


def _rounded(factor: float) -> float:
    return round(factor) if factor == round(factor) else float(f"{factor:.3g}")


def _loops(template: Template) -> list[dict[str, Any]]:
    names = [matrix.name for matrix in template.matrices]
    return [
        {
            "origin": end.loop.origin,
            "jobs": [j.number for j in template.script[end.start : at] if isinstance(j, Job)],
            "state": [
                dict(zip(("name", "initial", "next"), (names[m] for m in slot), strict=True))
                | {"final": names[end.loop.results[n]] if n in end.loop.results else None}
                for n, slot in enumerate(
                    zip(end.loop.variables, end.loop.initial, end.loop.following, strict=True)
                )
            ],
            "until": None if end.loop.verdict is None else names[end.loop.verdict],
            "max_iter": end.loop.max_iter,
            "expected_iter": end.loop.expected_iter,
        }
        for at, end in enumerate(template.script)
        if isinstance(end, LoopEnd)
    ]


def describe_loop(loop: dict[str, Any]) -> str:
    numbers = loop["jobs"]
    jobs = f"job {numbers[0]}" if numbers else "no job"
    if numbers[1:]:
        jobs = f"jobs {numbers[0]} to {numbers[-1]}"
    until = f" until {loop['until']} holds, at most" if loop["until"] else ""
    states = "; ".join(
        f"{s['name']} starts as {s['initial']}, then is {s['next']}"
        + (f", and ends as {s['final']}" if s["final"] else "")
        for s in loop["state"]
    )
    return (
        f"The loop at {loop['origin']} repeats {jobs}{until} {loop['max_iter']:,} times, and is "
        f"counted as {format_count(loop['expected_iter'], 'iteration')}. {states}."
    )


def job_formula(template: Template, job: Job) -> str:
    text = _formula(template, job.finish)
    is_bracketed = text.startswith("(") and text.endswith(")")
    return text[1:-1] if is_bracketed else text


def _formula(template: Template, pipeline: Pipeline) -> str:
    texts: list[str] = []
    for step in pipeline.steps:
        match step.op:
            case Read(matrix):
                text = template.matrices[matrix].name
            case Gathered(op, operands):
                text = op.describe([_formula(template, operand) for operand in operands])
                if len(text) > MAX_FORMULA_LENGTH:
                    text = op.describe(["..."] * min(len(operands), 3))
            case Generated():
                text = step.op.describe()
            case _:
                text = step.op.describe([texts[operand] for operand in step.operands])
                if len(text) > MAX_FORMULA_LENGTH:
                    text = step.op.describe(["..."] * len(step.operands))
        texts.append(text + (".T" if step.transposed else ""))
    return texts[-1]
