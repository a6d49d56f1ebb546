"""The jobs of an expected run in order, with each long loop shortened to a few stretches.

One iteration stands for a stretch, and takes as long as all of it. A sync in a loop comes once a
stretch. The time of a run without a hit is exact; the work that a hit undoes is known only to about
a stretch.
"""

from collections import Counter
from typing import NamedTuple

from cumulon.plans.history import History
from cumulon.plans.jobs import Job
from cumulon.plans.template import LoopBlock, LoopEnd, Template

MAX_JOBS_A_LOOP = 36
MIN_STRETCHES = 4


class Occurrence(NamedTuple):
    job: Job
    repeats: float
    """The runs of the job that it stands for."""
    operands: dict[int, int]
    """For each matrix that it reads and a job has made, the earlier occurrence."""
    inputs: dict[int, int]
    """For each matrix that it reads and is an input or names one, that input."""
    is_judged: bool
    """A loop's verdict is read after it."""


class Timeline(NamedTuple):
    occurrences: list[Occurrence]
    outputs: list[int]

    def sync_every(self, job: int) -> int:
        return max(1, round(next(o.repeats for o in self.occurrences if o.job.number == job)))


def make_timeline(template: Template) -> Timeline:
    stretches = _stretches(template)
    history = History(template)
    made: dict[int, int] = {}
    runs: list[tuple[Job, dict[int, int]]] = []
    while (step := history.advance()) is not None:
        if isinstance(step, LoopBlock):
            is_nested = len(history.iterations) > 1
            history.decide(history.iterations[-1] >= (1 if is_nested else stretches[id(step)]))
        else:
            made[len(history.instances) - 1] = len(runs)
            runs.append((step, history.instances[-1].operands))
    counts = Counter(job.number for job, _ in runs)
    verdicts = {loop.verdict for loop in template.loops}
    occurrences = [
        Occurrence(
            job,
            job.runs / counts[job.number],
            {matrix: made[instance] for matrix, instance in reads.items() if instance in made},
            {matrix: n for matrix, n in reads.items() if n < len(template.inputs)},
            job.output in verdicts,
        )
        for job, reads in runs
    ]
    outputs = (history.bound[matrix] for matrix in template.outputs.values())
    return Timeline(occurrences, [made[instance] for instance in outputs if instance in made])


def _stretches(template: Template) -> dict[int, int]:
    return {
        id(step.loop): min(
            step.loop.expected_iter,
            max(MIN_STRETCHES, MAX_JOBS_A_LOOP // max(position - step.start - 1, 1)),
        )
        for position, step in enumerate(template.script, 1)
        if isinstance(step, LoopEnd)
    }
