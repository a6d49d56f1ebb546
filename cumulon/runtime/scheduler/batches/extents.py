"""Decides whether a batch starts here, and how far it goes."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import LoopEnd, LoopStart, Template
from cumulon.plans.physical.batch_extent import BatchExtent
from cumulon.tiles.grid import Floats

MAX_STEPS = 256
"""Of the script, in one batch. The nodes are idle while the driver plans them."""


def find_extent(
    template: Template,
    position: int,
    is_allowed: Callable[[Job], bool],
    job_seconds: Floats,
    seconds: float,
    most_jobs: float,
    most_runs: Mapping[int, int],
) -> BatchExtent | None:
    """One of about so many `seconds`. None if it would save nothing."""
    script = template.script

    def may_hold(at: int) -> bool:
        return not isinstance(step := script[at], Job) or is_allowed(step)

    if isinstance(first := script[position], LoopEnd) and first.loop.verdict is None:
        # The driver knows by itself whether the loop goes on.
        return None
    start = stop = position
    while stop < min(len(script), position + MAX_STEPS) and may_hold(stop):
        stop += 1
    while stop > position and isinstance(script[stop - 1], LoopStart):
        stop -= 1
    repeats = False
    for end in script[position:stop]:
        # A loop that is under way repeats within the batch, if all of its body is allowed.
        if isinstance(end, LoopEnd) and start - end.start <= MAX_STEPS:
            is_whole = all(map(may_hold, range(end.start, start)))
            start, repeats = min(start, end.start) if is_whole else start, repeats or is_whole
    steps = script[start:stop]
    jobs = np.array([step.number - 1 for step in steps if isinstance(step, Job)], np.intp)
    verdicts = sum(isinstance(step, LoopEnd) and step.loop.verdict is not None for step in steps)
    if not len(jobs) or (len(jobs) + verdicts < 2 and not repeats):
        return None
    mean_seconds = float(np.average(job_seconds[jobs], weights=template.job_runs[jobs]))
    count = math.floor(min(seconds / max(mean_seconds, 1e-6), most_jobs))
    return BatchExtent(range(start, stop), count, most_runs) if count > 1 else None
