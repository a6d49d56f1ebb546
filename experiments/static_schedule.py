"""FISCH and BLIND against a greedy scheduler that places one task at a time."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cumulon.tiles.grid import Floats
from experiments._support.common import experiment
from experiments._support.task_placement import PLACERS, Placement

TASKS = 1000
FAST_SPEED = 1.5

Job = list[Floats]


def jobs_of(count: int, seed: int = 0, tasks: int = TASKS) -> list[Job]:
    """Like cumulon's: 2 to 10 stages, with a barrier after each. A stage's tasks take 10
    to 100 s, give or take a tenth."""
    rng, jobs = np.random.default_rng(seed), []
    for stages in rng.integers(2, 11, count):
        sizes = 1 + rng.multinomial(tasks - stages, rng.dirichlet(np.ones(stages)))
        jobs.append([10 ** rng.uniform(1, 2) * rng.uniform(0.9, 1.1, size) for size in sizes])
    return jobs


def speeds_of(nodes: int) -> Floats:
    return np.repeat([1, FAST_SPEED], [nodes // 2, nodes - nodes // 2])


class Greedy:
    """Each task goes to the gap, on any node, in which it ends first."""

    def __init__(self, speeds: Floats) -> None:
        self._nodes = [(speed, [0.0], [math.inf]) for speed in speeds.tolist()]

    def place(self, stages: Sequence[Floats]) -> list[Placement]:
        placements, ready = [], 0.0
        for works in stages:
            nodes, starts, ends = zip(*(self._put(w, ready) for w in works.tolist()), strict=True)
            placements.append(Placement(np.array(nodes), np.array(starts)))
            ready = max(ends)
        return placements

    def _put(self, work: float, ready: float) -> tuple[int, float, float]:
        best = math.inf, 0, 0, 0.0
        for node, (speed, starts, ends) in enumerate(self._nodes):
            seconds = work / speed
            for gap in range(bisect_left(ends, ready + seconds), len(ends)):
                finish = (start := max(starts[gap], ready)) + seconds
                if finish >= best[0]:
                    break
                if finish <= ends[gap]:
                    best = finish, node, gap, start
                    break
        finish, node, gap, start = best
        _, starts, ends = self._nodes[node]
        left = [(a, b) for a, b in ((starts[gap], start), (finish, ends[gap])) if b > a]
        starts[gap : gap + 1], ends[gap : gap + 1] = [a for a, _ in left], [b for _, b in left]
        return node, start, finish


def utilisation(jobs: list[Job], placed: list[list[Placement]], speeds: Floats) -> float:
    """The share of the nodes' capacity used until the last task ends. Raises if it is invalid."""
    rows = []
    for job, placements in zip(jobs, placed, strict=True):
        ready = 0.0
        for works, (nodes, starts) in zip(job, placements, strict=True):
            assert len(nodes) == len(works) and starts.min() >= ready - 1e-6, "a stage starts early"
            ready = (ends := starts + works / speeds[nodes]).max()
            rows.append(np.array([nodes, starts, ends, works]))
    table = np.concat(rows, axis=1)
    node, start, end, work = table[:, np.lexsort(table[1::-1])]
    assert (start[1:] >= end[:-1] - 1e-6)[node[1:] == node[:-1]].all(), "tasks overlap"
    return float(work.sum() / (speeds.sum() * end.max()))


def _measure(make: Callable[[Floats], Any], jobs: list[Job], nodes: int) -> dict[str, float]:
    started, schedule = time.perf_counter(), make(speeds := speeds_of(nodes))
    placed = [schedule.place(job) for job in jobs]
    microseconds = 1e6 * (time.perf_counter() - started) / (len(jobs) * TASKS)
    used = utilisation(jobs, placed, speeds)
    return {"microseconds_a_task": round(microseconds, 2), "utilisation": round(used, 4)}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """100 jobs of 1,000 tasks, all submitted at once, on 210 nodes of which half are 1.5 times as
    fast. Then 1,000 jobs on 1,600 nodes, without the greedy scheduler. Every schedule is checked.
    """
    jobs = jobs_of(5 if quick else 100)
    figures: dict[str, Any] = {"kind": "measured"}
    figures["greedy"] = greedy = _measure(Greedy, jobs, 210)
    for name, kind in PLACERS.items():
        figures[name] = found = _measure(kind, jobs, 210)
        found["times_as_fast"] = round(greedy["microseconds_a_task"] / found["microseconds_a_task"])
        figures[f"{name} on 1,600"] = _measure(kind, jobs_of(10 * len(jobs)), 1600)
    return figures


if __name__ == "__main__":
    main()
