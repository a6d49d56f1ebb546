"""Waiting for a stalled node, or leaving it: the learned policy against the two fixed ones."""

import os
import signal
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import click
import numpy as np

import cumulon as cm
from cumulon.runtime.recovery.bursts import BURST_LEVEL, BurstHistory
from experiments._support.common import SHARED_DATA, experiment
from tests.support import notices

NODE = "node"
TRACE_STEP_SECONDS = 300.0
BURSTS = 1000
RULES = "policy", "wait", "leave", "best"
LEAVING_SECONDS = (5, 20, 60, 300)
"""The time to recompute the node's tiles."""
KINDS = {"cron": (0.95, 1.0), "build": (0.95, 8.0), "backup": (0.65, 20.0), None: (0.75, 2.0)}
"""For each cause, its level and its shortest burst, in seconds. Lengths are Pareto."""
TAIL_INDEX = 1.2


class Reading(NamedTuple):
    at_seconds: float
    level: float
    cause: str | None = None


def heavy_tailed(seed: int, bursts: int) -> list[Reading]:
    """A reading each second in a burst, and one after it."""
    rng, readings, now = np.random.default_rng(seed), [], 0
    for cause in (list(KINDS)[kind] for kind in rng.integers(len(KINDS), size=bursts)):
        level, least_seconds = KINDS[cause]
        seconds = round(least_seconds * (1 + rng.pareto(TAIL_INDEX)))
        levels = np.clip(level + rng.normal(0, 0.02, seconds), BURST_LEVEL, 1).tolist()
        readings += [Reading(now + at, each, cause) for at, each in enumerate(levels)]
        readings.append(Reading(now + seconds, 0))
        now += seconds + 60
    return readings


def _bursts(readings: Sequence[Reading], burst_level: float) -> Iterator[list[Reading]]:
    """The readings of each burst, and the one that ends it."""
    periods = [list(period) for _, period in groupby(readings, lambda r: r.level >= burst_level)]
    for period, after in zip(periods, periods[1:], strict=False):  # noqa: RUF007
        if period[0].level >= burst_level:
            yield [*period, after[0]]


def evaluate(
    bursts: list[list[Reading]], learned: int, burst_level: float, costs: Sequence[float]
) -> dict[str, Any]:
    """Trains on the first bursts, and tests on the rest without further training. Waiting
    delays a run by the share of the node that is taken; leaving, by its cost."""
    history, tested = BurstHistory(burst_level), bursts[learned:]
    for burst in bursts[:learned]:
        for reading in burst:
            history.note(NODE, *reading)
    lengths = [burst[-1].at_seconds - burst[0].at_seconds for burst in bursts]
    delays: dict[str, Any] = {name: np.zeros(len(costs)) for name in RULES}
    errors = []
    for burst in tested:
        trial, step = _copy_sharing_history(history), burst[1].at_seconds - burst[0].at_seconds
        waited = step * np.cumsum([0, *(reading.level for reading in burst[:-1])])
        policy, undecided = np.full(len(costs), waited[-1]), np.ones(len(costs), bool)
        for at, reading in enumerate(burst[:-1]):
            trial.note(NODE, *reading)
            outlook = trial.outlook(NODE, step)
            if not at:
                errors.append(abs(outlook.left_seconds - step * (len(burst) - 1)))
            leaves = undecided & (np.array(costs) < outlook.break_even_seconds)
            policy[leaves] = (waited[at] + np.array(costs))[leaves]
            if not (undecided := undecided & ~leaves).any():
                break
        delays["policy"] += policy
        delays["wait"] += waited[-1]
        delays["leave"] += costs
        delays["best"] += np.minimum(waited[-1], costs)
    figures: dict[str, Any] = {"bursts": [learned, len(tested)]}
    if learned and tested:
        usual = statistics.mean(lengths[:learned])
        figures["mean_error_seconds"] = round(statistics.mean(errors), 1)
        figures["of_the_past_mean"] = round(
            statistics.mean(abs(usual - s) for s in lengths[learned:]), 1
        )
    return figures | {name: delay.round().astype(int).tolist() for name, delay in delays.items()}


def _copy_sharing_history(history: BurstHistory) -> BurstHistory:
    return deepcopy(history, {id(history._past): history._past})


def _real_traces() -> Iterator[tuple[str, list[float]]]:
    if not (paths := sorted((SHARED_DATA / "usage").glob("*"))):
        click.echo(f"Leaving out the real traces: there are none in {SHARED_DATA}.", err=True)
    for path in paths:
        is_table = path.suffix == ".csv"
        percents = np.loadtxt(path, delimiter=";", skiprows=int(is_table), usecols=4 * is_table)
        yield path.stem[:28], (percents / 100).tolist()


def _real_trace(levels: list[float], burst_level: float) -> dict[str, Any]:
    readings = [Reading(at * TRACE_STEP_SECONDS, level) for at, level in enumerate(levels)]
    bursts, half = list(_bursts(readings, burst_level)), readings[len(readings) // 2].at_seconds
    learned = sum(burst[-1].at_seconds <= half for burst in bursts)
    return evaluate(bursts, learned, burst_level, (60, 300, 1200))


def _pooled(results: list[dict[str, Any]], combine: Callable[..., Any]) -> dict[str, Any]:
    """Errors are averaged over the bursts that were predicted."""
    figures = {
        name: combine([each[name] for each in results], axis=0).round().astype(int).tolist()
        for name in ("bursts", *RULES)
    }
    predicted = [each for each in results if "mean_error_seconds" in each]
    counts = [each["bursts"][1] for each in predicted]
    return figures | {
        name: round(statistics.fmean([each[name] for each in predicted], counts), 1)
        for name in ("mean_error_seconds", "of_the_past_mean")
        if predicted
    }


def paused(seconds: float | None, frozen_after: float) -> dict[str, Any]:
    """One real worker is stopped when it holds some 6 s of paced work, and perhaps goes on."""
    plan = replace(notices.plan_by_rows(program := notices.chain(6)), transient=2)
    machine = replace(plan.profiles[0], task_seconds=0.6, ingress_bytes_per_second=1e9)
    with cm.LocalCluster(1, 2, pace=machine, frozen_after=frozen_after) as cluster:
        pid = cluster.nodes[-1].pid

        def pause(_: float) -> None:
            os.kill(pid, signal.SIGSTOP)
            if seconds:
                threading.Timer(seconds, os.kill, [pid, signal.SIGCONT]).start()

        with notices.after_job(5, pause):
            stats = cm.run(program, cluster, plan=plan).stats
    return {"hits": stats["hits"], "seconds": round(stats["seconds"], 1)}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Total delay in seconds for each cost of leaving, and the error of a burst's predicted length.
    Real traces are also evaluated with bursts from 30% load, since they have few from 50%.
    """
    figures: dict[str, Any] = {"kind": "simulated; the paused workers are paced"}
    traces = dict(_real_traces())
    for level in (BURST_LEVEL, 0.3) if traces else ():
        real = {f"{name} from {level:.0%}": _real_trace(traces[name], level) for name in traces}
        figures |= real | {f"all real ones from {level:.0%}": _pooled([*real.values()], np.sum)}
    costs, results = LEAVING_SECONDS[: 3 if quick else None], []
    seeds, count = (1, BURSTS // 2) if quick else (10, BURSTS)
    for seed in range(seeds):
        bursts = list(_bursts(heavy_tailed(seed, count), BURST_LEVEL))
        results.append(evaluate(bursts, count // 2, BURST_LEVEL, costs))
        figures[f"heavy-tailed {seed}"] = results[-1]
    figures["heavy-tailed, on average"] = _pooled(results, np.mean)
    if not quick:
        figures["paused for 2 s"], figures["paused for good"] = paused(2, 1), paused(None, 1)
    return figures


if __name__ == "__main__":
    main()
