"""A run in plain words."""

from typing import Any

from cumulon.plans.resources import ClusterSize
from cumulon.reports.runs.account import Account
from cumulon.reports.runs.record import RunRecord, Stop
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_duration, format_hours

MAX_NAMED_OUTPUTS = 5
_PLACES = {
    "local": "on this computer",
    "attached": "on a cluster that was already running",
    "replay": "in a replay of a market's history",
    "rented": "on rented machines",
}


def summary(record: RunRecord, stats: dict[str, Any], account: Account) -> str:
    names = record.outputs
    outputs = format_count(len(names), "output")
    if len(names) <= MAX_NAMED_OUTPUTS:
        outputs = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    verb = "went on from saved work, and finished" if stats["resumed"] else "computed"
    sentences = [
        f"The run {verb} {outputs} in {_time_and_place(record, account)}.",
        _cost(record, account),
        _losses(record, stats),
    ]
    if deadline := record.deadline_hours:
        hours = stats.get("replay", {}).get("hours", record.timeline.seconds / SECONDS_PER_HOUR)
        verb = "met" if hours <= deadline else "missed"
        sentences.append(f"It {verb} its deadline of {format_hours(deadline)}.")
    return " ".join(sentences)


def stop_summary(record: RunRecord, stats: dict[str, Any], account: Account, stop: Stop) -> str:
    verb = "stopped" if stop.error else "was interrupted"
    if stop.share_done is None:
        time = format_duration(account.seconds)
        return f"It {verb} after {time}, before it had computed anything. {_cost(record, account)}"
    when = (
        f"at {stop.share_done:.0%} of its work"
        if stop.share_done < 1
        else "as it saved its outputs"
    )
    how = f"It {verb} {when}, after {_time_and_place(record, account)}."
    return " ".join([how, _cost(record, account), _losses(record, stats)])


def _time_and_place(record: RunRecord, account: Account) -> str:
    counts = {count.total for count in record.timeline.node_counts}
    nodes = ("up to " if len(counts) > 1 else "") + format_count(max(counts), "worker node")
    return f"{format_duration(account.seconds)}, {_PLACES[record.venue]}, with {nodes}"


def _cost(record: RunRecord, account: Account) -> str:
    if not account.items:
        if record.venue == "replay":
            return "It had no plan with prices, so there is no bill."
        return "Nothing was rented for it, so there is no bill."
    subject = "The nodes' working time would have" if record.venue == "replay" else "It"
    if record.had_earlier_run:
        subject = "With its earlier runs, the cluster has"
    text, forecast = f"{subject} cost {account.dollars(account.cost)}", account.forecast
    if not (forecast and account.is_comparable):
        return f"{text}."
    side = "stayed within" if account.cost <= forecast.cost_p95 else "went over"
    most = account.dollars(forecast.cost_p95)
    return (
        f"{text}. Its plan had forecast {account.dollars(forecast.cost)} and "
        f"{format_duration(SECONDS_PER_HOUR * forecast.hours)}, and at most "
        f"{most} in 19 runs out of 20. This run {side} that {most}."
    )


def _losses(record: RunRecord, stats: dict[str, Any]) -> str:
    if not (losses := record.timeline.losses):
        return "No node was lost."
    hits = sum(loss.hits for loss in losses)
    times = {1: "once", 2: "twice"}.get(hits, f"{hits:,} times")
    seconds = format_duration(sum(loss.seconds for loss in losses))
    redone = "no finished work had to be done again"
    if stats["tiles_recomputed"]:
        flops = stats["flops_on_primary"] + stats["flops_on_transient"]
        share = stats["flops_recomputed"] / max(flops, stats["flops_recomputed"], 1)
        amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
        redone = f"{amount} of the run's arithmetic went into redoing lost work"
    return f"It lost nodes {times}. Recovering took {seconds}, and {redone}."


def bill_notes(
    record: RunRecord, stats: dict[str, Any], account: Account, is_finished: bool
) -> list[str]:
    """What is missing from the comparison, and what it leaves out."""
    notes = []
    if record.venue == "rented":
        notes.append(
            "The bill is cumulon's own count, from the launch of the cluster to the end of this "
            "run. It is not the cloud's invoice, and leaves out tax."
        )
    elif account.items:
        notes.append(
            "Nothing was really rented. The bill prices the nodes' working time in the history, "
            "and leaves out their first start, disks, addresses and the bucket."
        )
    elif record.venue == "replay":
        notes.append("There is no bill: only a plan gives a replay its prices.")
    else:
        notes.append("There is no bill: cumulon meters only the machines that it rents.")
    if not (account.forecast and (size := record.planned_size)):
        notes.append(
            "There is no forecast, because the run had no plan with prices. To get one, make a "
            "plan with “cumulon plan”, and give it to the run with “--plan”."
        )
    elif stats["resumed"]:
        notes.append("The forecast is for the whole run. All else here covers only this last part.")
    elif record.had_earlier_run:
        notes.append("The forecast is for one run, and the bill includes the earlier ones.")
    elif not account.items:
        notes.append(f"The forecast is what the plan expects on {_rented(size)}.")
    elif not is_finished:
        notes.append("The forecast is for a whole run, and the bill is for the part that ran.")
    elif not account.is_comparable:
        notes.append(
            f"The forecast is for {_rented(size)}. This run had other nodes, another bid or "
            "another store, so it does not hold."
        )
    notes += (
        f"After {format_hours(each['at_hours'])} the work was far from what the plan assumed, so "
        "the rest was planned again. The whole run was then expected to cost "
        f"{account.dollars(each['expected_cost'])} and take {format_hours(each['expected_hours'])}."
        for each in stats.get("replans", ())
    )
    return notes


def _rented(size: ClusterSize) -> str:
    return f"{size.primary:,} on-demand and {format_count(size.transient, 'spot node')}"
