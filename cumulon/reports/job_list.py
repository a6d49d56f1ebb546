"""A layout's jobs as plain values, for `explain` and for the report."""

from collections.abc import Collection, Sequence
from typing import Any

from cumulon.plans.jobs import Job, Pipeline, ProductResult, Read
from cumulon.plans.layout import Layout
from cumulon.plans.leaves import Generated
from cumulon.plans.template import Template
from cumulon.tiles.units import format_bytes, format_flops, format_shape

MAX_FORMULA_LENGTH = 100
JOB_COLUMNS = ("Job", "Computes", "Shape", "Tile", "Split", "Read factors", "Flops", "Task memory")
SPLIT_LEGEND = (
    "Split: groups of rows x columns x inner dimension; each combination is a task. "
    "Read factor: how many tasks read each tile."
)


def describe_layout(
    layout: Layout, task_bytes: Sequence[float], syncs: Collection[int]
) -> dict[str, Any]:
    template = layout.template
    names = [matrix.name for matrix in template.matrices]
    jobs = [
        {
            "number": job.number,
            "output": names[job.output],
            "formula": _formula(template, job, job.finish),
            "origin": template.matrices[job.output].origin,
            "shape": list(job.shape),
            "dtype": template.matrices[job.output].dtype.name,
            "tile": [layout.tiling.edge(length) for length in job.shape],
            "split": split._asdict(),
            "tasks": split.tasks,
            "read_factors": {names[matrix]: factor for matrix, factor in factors.items()},
            "flops": job.flops,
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
        "rewrites": list(template.rewrites),
        "warnings": list(template.warnings),
    }


def job_cells(job: dict[str, Any]) -> list[str]:
    """A job of `describe_layout` under `JOB_COLUMNS`."""
    return [
        str(job["number"]),
        f"{job['output']} = {job['formula']}",
        format_shape(job["shape"]),
        format_shape(job["tile"]),
        format_shape(tuple(job["split"].values())),
        ", ".join(f"{name}: {factor}" for name, factor in job["read_factors"].items()),
        format_flops(job["flops"]),
        format_bytes(job["task_memory_bytes"]),
    ]


def _formula(template: Template, job: Job, pipeline: Pipeline) -> str:
    texts: list[str] = []
    for step in pipeline.steps:
        match step.op:
            case Read(matrix):
                text = template.matrices[matrix].name
            case ProductResult(number):
                product = job.products[number]
                left, right = (_formula(template, job, p) for p in (product.left, product.right))
                text = f"({left} @ {right})"
            case Generated():
                text = step.op.describe()
            case _:
                text = step.op.describe([texts[operand] for operand in step.operands])
        text += ".T" * step.transposed
        texts.append(text if len(text) <= MAX_FORMULA_LENGTH else "...")
    text = texts[-1] if texts[-1] != "..." else f"{len(texts):,} fused steps"
    is_whole_job = pipeline is job.finish and text.startswith("(") and text.endswith(")")
    return text[1:-1] if is_whole_job and len(texts) + len(job.products) > 1 else text
