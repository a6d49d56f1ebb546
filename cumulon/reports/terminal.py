"""Plans and runs, for the terminal."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType

from cumulon.optimizer.recommendation import Recommendation
from cumulon.optimizer.sensitivity import WhatIf
from cumulon.plans.machine import Machine
from cumulon.reports import wording
from cumulon.reports.blocks import prose, table, warning
from cumulon.reports.job_list import JOB_COLUMNS, SPLIT_LEGEND, describe_loop, job_cells
from cumulon.tiles.units import (
    format_bytes,
    format_count,
    format_dollars,
    format_flops,
    format_hours,
)

TABLE_WIDTH = 160
MAX_LISTED = 12
MAX_JOB_ROWS = 200
MAX_TIMED_ROWS = 30


def show(renderable: RenderableType) -> None:
    if sys.stdout.isatty():
        Console().print(renderable)
    else:
        print(as_text(renderable))


def as_text(renderable: RenderableType) -> str:
    text = io.StringIO()
    console = Console(file=text, width=TABLE_WIDTH, color_system=None, force_jupyter=False)
    console.print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def advice_summary(advice: Recommendation, what_ifs: Sequence[WhatIf] = ()) -> RenderableType:
    changes = table(wording.WHAT_IF_COLUMNS, wording.what_ifs(advice, what_ifs), right=(1, 2, 3, 5))
    return Group(
        prose(wording.headline(advice), "bold"),
        table(("", "Baseline", "Recommended"), wording.comparison(advice), right=(1, 2)),
        prose(wording.request(advice), "bold"),
        prose(advice.reason),
        *([changes] if what_ifs else []),
        *map(warning, advice.warnings),
        prose(f"{wording.provenance(advice)} {wording.LEFT_OUT}", "dim"),
    )


def explanation(facts: dict[str, Any]) -> RenderableType:
    cluster, jobs = facts["cluster"], facts["jobs"]
    synced = [str(job["number"]) for job in jobs if job["sync"]]
    return Group(
        prose(
            f"{format_count(len(jobs), 'job')}, {format_flops(facts['flops'])}, split for "
            f"{cluster['primary']} + {cluster['transient']} nodes of {cluster['machine']} with "
            f"{format_count(cluster['slots'], 'slot')} each.",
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

    price = format_dollars(machine.on_demand_price) + " (assumed)" * machine.price_is_assumed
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
    return Group(table(("", "One node"), rows, right=(1,)), prose(machine.description, "dim"))


def run_summary(stats: dict[str, Any]) -> RenderableType:
    synced = f"; synced after jobs: {', '.join(map(str, stats['syncs']))}" if stats["syncs"] else ""
    return Group(
        prose(
            f"Ran {format_count(stats['jobs'], 'job')} in {stats['seconds']:.1f} s, through "
            f"{format_count(stats['hits'], 'hit')}{synced}.",
            "bold",
        ),
        prose(
            f"Tiles: {stats['tiles_written']:,} written, {stats['tiles_lost']:,} lost, "
            f"{stats['tiles_recomputed']:,} recomputed. Moved "
            f"{format_bytes(stats['bytes_to_transient'])} to the transient store and "
            f"{format_bytes(stats['bytes_to_primary'])} to the primary store."
        ),
        *([prose(_replayed(stats["replay"]))] if "replay" in stats else []),
        *([prose(_noticed(stats))] if stats["notices"] else []),
        *(_job_times(stats) if stats["job_times"] else []),
        *([bill_summary(stats["bill"])] if "bill" in stats else []),
    )


def bill_summary(bill: dict[str, Any]) -> RenderableType:
    cost, on_demand, spot, extras = (
        format_dollars(bill[f"{part}cost"])
        for part in ("", "on_demand_", "spot_", "disk_and_address_")
    )
    predicted = "There was no prediction for these nodes."
    if bill["predicted_cost"] is not None:
        predicted = (
            f"The plan predicted {format_dollars(bill['predicted_cost'])} and "
            f"{format_hours(bill['predicted_hours'])}, without start-up, disks and addresses."
        )
    return Group(
        prose(
            f"The bill is {cost} in total, for {format_hours(bill['hours'])}. {predicted}", "bold"
        ),
        prose(
            f"On demand {on_demand}, spot {spot}, disks and addresses {extras}. It is metered "
            "here, not EC2's invoice, and leaves out data transfer, S3 and tax.",
            "dim",
        ),
    )


def _noticed(stats: dict[str, Any]) -> str:
    saved = format_count(stats["tiles_saved"], "tile")
    return f"{format_count(stats['notices'], 'node')} had notice, in which {saved} could be saved."


def _replayed(facts: dict[str, Any]) -> str:
    text = f"In the history's time it took {format_hours(facts['hours'])}"
    if deadline := facts["deadline_hours"]:
        verb = "met" if facts["met_deadline"] else "missed"
        text += f", and {verb} its deadline of {format_hours(deadline)}"
    text += (
        f". Spot nodes were lost {format_count(facts['losses'], 'time')} and joined again "
        f"{format_count(facts['rejoins'], 'time')}. Added on-demand nodes ran for "
        f"{facts['reserve_node_hours']:.3g} node-hours."
    )
    cost = facts["cost"]
    return text + ("" if cost is None else f" At the plan's prices that is {format_dollars(cost)}.")


def _job_times(stats: dict[str, Any]) -> list[RenderableType]:
    times = {str(job["job"]): job for job in stats["job_times"]} | {"Syncs": stats["sync_times"]}
    keys = "predicted_seconds", "seconds"
    times["In all"] = {key: sum(each[key] for each in times.values()) for key in keys}
    rows = [[name, *(f"{each[key]:,.2f} s" for key in keys)] for name, each in times.items()]
    if len(rows) > MAX_TIMED_ROWS:
        rows[MAX_TIMED_ROWS - 3 : -2] = [["..."]]
    recovery = " Recovery counts towards the job that was hit." * bool(stats["hits"])
    note = "Predicted without a hit, from the {kind} profile of {name}.".format(**stats["profile"])
    return [
        table(("Job", "Predicted", "Actual"), rows, right=(1, 2)),
        prose(note + recovery, "dim"),
    ]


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
    rows = [
        (", ".join(map(str, numbers[:MAX_LISTED])) + ", ..." * (len(numbers) > MAX_LISTED), *kind)
        for kind, numbers in kinds.items()
    ]
    values = ", ".join(
        f"{name} = {value:,}" if isinstance(value, int) else f"{name} = {value:.3g}"
        for name, value in facts["symbols"].items()
    )
    total = f"Flops in all: {facts['flops_formula']}" + f", where {values}" * bool(values)
    return [table(("Jobs", "Shape", "Flops a run"), rows, right=()), prose(f"{total}.")]
