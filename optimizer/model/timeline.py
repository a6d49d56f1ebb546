"""The jobs of an expected run in order, with each long loop shortened.

A long loop is its first iterations, until a recovery reaches back as far as it ever will, and then
a few that each stand for a stretch of iterations. Each of those takes as long as its stretch, but
a hit undoes only single iterations' work.
"""

import math
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import (
    MAX_UNSYNCED_JOBS,
    LoopBlock,
    LoopEnd,
    LoopStart,
    Template,
)
from cumulon.plans.physical.run_history import RunHistory

STRETCHES = (32, 16, 8, 4)
"""Multiples of the periods of syncs. A loop gets the most that keep it within `SLOW_JOBS`."""
SLOW_JOBS = 96


class Occurrence(NamedTuple):
    job: Job
    turn: int
    """Counts the job's occurrences, from 1."""
    repeats: float
    """The runs of the job that it stands for."""
    iterations: float
    """Those of the outermost loop that it stands for."""
    most_repeats: float
    """If every loop goes on to its `deadline_iter`."""
    loop: LoopBlock | None
    """The outermost."""
    operands: dict[int, int]
    """For each matrix that it reads and a job has made, the earlier occurrence."""
    inputs: dict[int, int]
    """For each matrix that it reads and is an input or names one, that input."""
    is_judged: bool
    """A loop's verdict is read after it."""


class Timeline(NamedTuple):
    occurrences: list[Occurrence]
    outputs: list[int]
    horizons: NDArray[np.intp]
    """For each occurrence, the last in which a hit can call for its result."""


_KNOWN: WeakKeyDictionary[Template, Timeline] = WeakKeyDictionary()


def make_timeline(template: Template) -> Timeline:
    if template not in _KNOWN:
        _KNOWN[template] = _shortened(template)
    return _KNOWN[template]


def _shortened(template: Template) -> Timeline:
    stretches = _stretches(template)
    history = RunHistory(template)
    made: dict[int, int] = {}
    runs: list[tuple[Job, dict[int, int]]] = []
    while (step := history.advance()) is not None:
        if isinstance(step, LoopBlock):
            is_nested = len(history.iterations) > 1
            history.decide(history.iterations[-1] >= (1 if is_nested else len(stretches[id(step)])))
        else:
            made[len(history.instances) - 1] = len(runs)
            runs.append((template.jobs[step.matrix - len(template.inputs)], step.operands))
    turns = Counter[int]()
    verdicts, loops_of = {loop.verdict for loop in template.loops}, _enclosing_loops(template)
    occurrences = []
    for job, reads in runs:
        turns[job.number] += 1
        loops = loops_of[job.number - 1]
        iterations = stretches[id(loops[0])][turns[job.number] - 1] if loops else 1
        share = iterations / loops[0].expected_iter if loops else 1
        occurrences.append(
            Occurrence(
                job,
                turns[job.number],
                job.runs * share,
                iterations,
                math.prod(loop.deadline_iter for loop in loops) * share,
                loops[0] if loops else None,
                {matrix: made[instance] for matrix, instance in reads.items() if instance in made},
                {matrix: n for matrix, n in reads.items() if n < len(template.inputs)},
                job.output in verdicts,
            )
        )
    bound = (history.bound[matrix] for matrix in template.outputs.values())
    outputs = [made[instance] for instance in bound if instance in made]
    return Timeline(occurrences, outputs, _horizons(occurrences, outputs))


def _stretches(template: Template) -> dict[int, list[float]]:
    """For each loop, the iterations that each of its turns stands for."""
    found = {}
    for position, step in enumerate(template.script, 1):
        if isinstance(step, LoopEnd):
            jobs, iterations = max(position - step.start - 1, 1), step.loop.expected_iter
            first = math.ceil(MAX_UNSYNCED_JOBS / jobs)
            slow = next((n for n in STRETCHES if n * jobs <= SLOW_JOBS), STRETCHES[-1])
            turns = [1.0] * first + [max(1, (iterations - first) / slow)] * slow
            found[id(step.loop)] = turns[:iterations]
    return found


def _enclosing_loops(template: Template) -> list[tuple[LoopBlock, ...]]:
    """For each job, outermost first."""
    found, loops = [], list[LoopBlock]()
    for step in template.script:
        if isinstance(step, LoopStart):
            loops.append(step.loop)
        elif isinstance(step, LoopEnd):
            loops.pop()
        else:
            found.append(tuple(loops))
    return found


def _horizons(occurrences: list[Occurrence], outputs: list[int]) -> NDArray[np.intp]:
    """A run makes an unplanned sync before a recovery could pass through more than so many jobs."""
    horizons = np.arange(len(occurrences))
    horizons[outputs] = len(occurrences) - 1
    links = [(made, at) for at, each in enumerate(occurrences) for made in each.operands.values()]
    makers, readers = np.array(links, np.intp).reshape(-1, 2).T
    for _ in range(MAX_UNSYNCED_JOBS + 1):
        np.maximum.at(horizons, makers, horizons[readers])
    return horizons
