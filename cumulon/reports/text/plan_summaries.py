"""Advice, explanations and machine profiles, for the terminal."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Group, RenderableType

from cumulon.optimizer.search.alternatives import Alternative
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf
from cumulon.plans.resources import Machine
from cumulon.reports import wording
from cumulon.reports.assumptions import chief_assumptions
from cumulon.reports.job_list import JOB_COLUMNS, SPLIT_LEGEND, describe_loop, job_cells
from cumulon.reports.text.terminal import prose, table, warning
from cumulon.tiles.units import format_bytes, format_count, format_dollars, format_flops

MAX_LISTED = 12
MAX_JOB_ROWS = 200


def advice_summary(
    advice: Recommendation,
    alternatives: Sequence[Alternative] = (),
    what_ifs: Sequence[WhatIf] = (),
) -> RenderableType:
    others = wording.alternatives(advice, alternatives)
    changes = wording.what_ifs(advice, what_ifs)
    return Group(
        prose(wording.headline(advice), "bold"),
        table(wording.comparison_columns(advice), wording.comparison(advice), right=(1, 2)),
        prose(wording.request(advice), "bold"),
        prose(f"{wording.limit(advice)} {advice.reason}"),
        *([table(wording.ALTERNATIVE_COLUMNS, others, right=(2, 3, 4))] if others else []),
        *([table(wording.WHAT_IF_COLUMNS, changes, right=(1, 2, 3, 5))] if changes else []),
        *(prose(f"- {sentence}", "dim") for sentence in chief_assumptions(advice)),
        *map(warning, advice.warnings),
    )


def explanation(facts: dict[str, Any]) -> RenderableType:
    cluster, jobs = facts["cluster"], facts["jobs"]
    synced = [str(job["number"]) for job in jobs if job["sync"]]
    return Group(
        prose(
            f"{format_count(len(jobs), 'job')}, {format_flops(facts['flops'])}, split for "
            f"{cluster['primary']} primary + {cluster['transient']} transient nodes of "
            f"{cluster['machine']} with {format_count(cluster['slots'], 'slot')} each.",
            "bold",
        ),
        table(JOB_COLUMNS, _job_rows(jobs), right=(0, 6, 7)),
        *(prose(describe_loop(loop)) for loop in facts["loops"]),
        *_formulas(facts),
        *([prose(f"Syncs after jobs: {', '.join(synced)}.")] if synced else []),
        *(prose(f"Rewrite at {note}.") for note in facts["rewrites"]),
        *map(warning, facts["warnings"]),
        prose(SPLIT_LEGEND, "dim"),
    )


def profile_summary(machine: Machine) -> RenderableType:
    def rate(per_second: float | None, format: Callable[[float], str] = format_bytes) -> str:
        return f"{format(per_second or 0)}/s"

    price = format_dollars(machine.on_demand_price)
    if machine.price_is_assumed:
        price += " (assumed)"
    rows = [
        ("Slots, memory", f"{machine.slots}, {format_bytes(machine.memory_bytes)}"),
        ("Dense products", rate(machine.flops_per_second, format_flops)),
        ("Sparse products", rate(machine.sparse_flops_per_second, format_flops)),
        ("Element-wise steps", rate(machine.elements_per_second, format_flops)),
        ("Disk", rate(machine.disk_bytes_per_second)),
        (
            "Network, out and in",
            f"{rate(machine.egress_bytes_per_second)}, {rate(machine.ingress_bytes_per_second)}",
        ),
        (
            "Overhead of a task, a tile",
            f"{machine.task_seconds * 1e3:.2g} ms, {machine.tile_seconds * 1e3:.2g} ms",
        ),
        ("Spread of task times", f"{machine.task_spread:.0%}"),
        ("Price an hour", price),
    ]
    if bucket := machine.bucket:
        speeds = rate(bucket.node_bytes_per_second), rate(bucket.connection_bytes_per_second)
        rows.insert(6, ("Bucket, for the node and a connection", ", ".join(speeds)))
        rows.insert(7, ("Bucket's latency", f"{bucket.latency_seconds * 1e3:.3g} ms"))
    return Group(table(("", "One node"), rows, right=(1,)), prose(machine.description, "dim"))


def _job_rows(jobs: list[dict[str, Any]]) -> list[list[str]]:
    if len(jobs) <= MAX_JOB_ROWS:
        return list(map(job_cells, jobs))
    half = MAX_JOB_ROWS // 2
    gap = ["...", f"{len(jobs) - 2 * half:,} more jobs, which --json lists"]
    return [*map(job_cells, jobs[:half]), gap, *map(job_cells, jobs[-half:])]


def _formulas(facts: dict[str, Any]) -> list[RenderableType]:
    """A row for each kind of job, since an unrolled loop repeats a few."""
    kinds: dict[tuple[str, str], list[int]] = {}
    for job in facts["jobs"]:
        kinds.setdefault((job["shape_formula"], job["flops_formula"]), []).append(job["number"])
    rows = []
    for kind, numbers in kinds.items():
        more = ", ..." if len(numbers) > MAX_LISTED else ""
        rows.append((", ".join(map(str, numbers[:MAX_LISTED])) + more, *kind))
    values = ", ".join(
        f"{name} = {value:,}" if isinstance(value, int) else f"{name} = {value:.3g}"
        for name, value in facts["symbols"].items()
    )
    total = f"Flops in all: {facts['flops_formula']}" + (f", where {values}" if values else "")
    return [table(("Jobs", "Shape", "Flops a run"), rows, right=()), prose(f"{total}.")]
