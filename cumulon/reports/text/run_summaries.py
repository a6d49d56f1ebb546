"""Runs and their bills, for the terminal."""

from functools import partial
from typing import Any

from rich.console import Group, RenderableType

from cumulon.reports.text.terminal import prose, table
from cumulon.tiles.units import format_bytes, format_count, format_dollars, format_hours

MAX_TIMED_ROWS = 30
RESTARTED = "A sparse tile did not fit in memory, so the run started again with smaller tiles."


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
            f"{stats['tiles_recomputed']:,} recomputed.{_traffic_summary(stats)}"
        ),
        *([prose("It went on from the work directory.")] if stats["resumed"] else []),
        *([prose(RESTARTED)] if stats["restarts"] else []),
        *([prose(_replay_summary(stats["replay"]))] if "replay" in stats else []),
        *([prose(_notice_summary(stats))] if stats["notices"] else []),
        *(_job_times(stats) if stats["job_times"] else []),
        *([bill_summary(stats["bill"])] if "bill" in stats else []),
    )


def bill_summary(bill: dict[str, Any]) -> RenderableType:
    predicted, forecast = "There was no prediction for these nodes.", bill["predicted_items"] or {}
    money = partial(format_dollars, total=bill["cost"])
    if bill["predicted_cost"] is not None:
        predicted = (
            f"The plan predicted {money(bill['predicted_cost'])} and "
            f"{format_hours(bill['predicted_hours'])}"
            + ("." if forecast else ", without start-up, disks and addresses.")
        )
    items = (
        f"{name.replace('_', ' ')} {money(dollars)}"
        + (f" (predicted {money(forecast[name])})" if name in forecast else "")
        for name, dollars in bill["items"].items()
        if dollars or forecast.get(name)
    )
    cost, hours = money(bill["cost"]), format_hours(bill["hours"])
    return Group(
        prose(f"The bill is {cost} in total, for {hours}. {predicted}", "bold"),
        prose(
            f"The items are {', '.join(items)}. It is metered here, not AWS's invoice, and leaves "
            "out tax.",
            "dim",
        ),
    )


def _traffic_summary(stats: dict[str, Any]) -> str:
    text = ""
    if stats["bytes_to_transient"] or stats["bytes_to_primary"]:
        text += (
            f" Moved {format_bytes(stats['bytes_to_transient'])} to the transient store and "
            f"{format_bytes(stats['bytes_to_primary'])} to the primary store."
        )
    if stats["store_requests"]:
        text += (
            f" Read {format_bytes(stats['bytes_from_store'])} and wrote "
            f"{format_bytes(stats['bytes_to_store'])}, with "
            f"{format_count(stats['store_requests'], 'request')} to URLs."
        )
    return text


def _notice_summary(stats: dict[str, Any]) -> str:
    saved = format_count(stats["tiles_saved"], "tile")
    return f"{format_count(stats['notices'], 'node')} had notice, in which {saved} could be saved."


def _replay_summary(facts: dict[str, Any]) -> str:
    text = f"In the history's time it took {format_hours(facts['hours'])}"
    if deadline := facts["deadline_hours"]:
        verb = "met" if facts["met_deadline"] else "missed"
        text += f", and {verb} its deadline of {format_hours(deadline)}"
    text += (
        f". Spot nodes were lost {format_count(facts['losses'], 'time')} and joined again "
        f"{format_count(facts['rejoins'], 'time')}. Added on-demand nodes ran for "
        f"{facts['reserve_node_hours']:.3g} node-hours."
    )
    if facts["moves"]:
        zones = ", then ".join(facts["zones"])
        text += f" It moved {format_count(facts['moves'], 'time')}: its nodes were in {zones}."
    elif facts["zones"]:
        text += f" Its nodes stayed in {facts['zones'][0]}."
    if (cost := facts["cost"]) is not None:
        text += f" At the plan's prices that is {format_dollars(cost, cost)}."
    return text


def _job_times(stats: dict[str, Any]) -> list[RenderableType]:
    times = {str(job["job"]): job for job in stats["job_times"]} | {"Syncs": stats["sync_times"]}
    keys = "predicted_seconds", "seconds"
    times["In all"] = {key: sum(each[key] for each in times.values()) for key in keys}
    rows = [[name, *(f"{each[key]:,.2f} s" for key in keys)] for name, each in times.items()]
    if len(rows) > MAX_TIMED_ROWS:
        rows[MAX_TIMED_ROWS - 3 : -2] = [["..."]]
    note = (
        "The predictions are for a run without a hit, at the {kind} speeds of {name}. The table "
        "leaves out the time to start the run, read its inputs and save its outputs."
    ).format(**stats["profile"])
    if stats["hits"]:
        note += " A recovery counts towards the job that was hit, unless short jobs ran together."
    return [
        table(("Job", "Predicted", "Actual"), rows, right=(1, 2)),
        prose(note, "dim"),
    ]
