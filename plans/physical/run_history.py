"""How far a run has come: a template with its loops unrolled up to now.

Each time a job runs it makes a new instance of its output. Instances are numbered in the order of
making, so without loops they have their matrices' numbers. Stores, lineage and recovery know only
instances. A loop's verdict is given once and never asked for again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import LoopBlock, LoopEnd, LoopStart, Template
from cumulon.tiles.sources import ArraySource, Source


class Instance(NamedTuple):
    matrix: int
    operands: dict[int, int]
    """For each matrix that its job reads, the instance."""
    source: Source | None = None
    """If it is loaded."""
    job: Job | None = None
    """If it is computed: its job, as of the iteration that it belongs to."""


class RunHistory:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.instances = [Instance(n, {}, leaf.source) for n, leaf in enumerate(template.inputs)]
        self.bound: dict[int, int] = {}
        """The instance of each matrix that is still to be read."""
        self.iterations: list[int] = []
        """Of each open loop, outermost first, counting the one under way."""
        self.unconverged: set[str] = set()
        """The origins of the loops that stopped at their limit."""
        self.warnings: set[str] = set()
        """From the loops that warn if they repeat."""
        self._names: Counter[int] = Counter()
        self._released: list[int] = []
        self._done = 0
        self._ending: defaultdict[int, list[int]] = defaultdict(list)
        for matrix, (_, last) in enumerate(template.lifetimes):
            self._ending[last].append(matrix)
        self._bind((number, number) for number in range(len(template.inputs)))

    @property
    def is_at_end(self) -> bool:
        """Whether the last job has begun."""
        return self._done == len(self.template.script)

    @property
    def settled_jobs(self) -> int:
        """How many of the template's jobs, from the first, will not begin again."""
        jobs = settled = depth = 0
        for step in self.template.script[: self._done]:
            jobs += isinstance(step, Job)
            depth += isinstance(step, LoopStart) - isinstance(step, LoopEnd)
            settled = settled if depth else jobs
        return settled

    def is_needed(self, instance: int) -> bool:
        return self._names[instance] > 0

    def take_released(self) -> list[int]:
        """The instances that some matrix has stopped referring to since the last call."""
        released, self._released = self._released, []
        return released

    def certain_next_job(self) -> Job | None:
        """The job that comes next, if no verdict and no loop's exit lies before it."""
        script, at = self.template.script, self._done
        if at < len(script) and isinstance(end := script[at], LoopEnd):
            repeats = end.loop.verdict is None and self.iterations[-1] < end.loop.max_iter
            at = end.start if repeats else at
        while at < len(script) and isinstance(script[at], LoopStart):
            at += 1
        return step if at < len(script) and isinstance(step := script[at], Job) else None

    def advance(self) -> Job | LoopBlock | None:
        """Begin the next job, whose result is then the last instance; or reach the end of an
        iteration, which `decide` must follow; or, with None, the end of the program."""
        script = self.template.script
        while self._done < len(script):
            step = script[self._done]
            if isinstance(step, LoopEnd):
                return step.loop
            self._done += 1
            if isinstance(step, LoopStart):
                self.iterations.append(1)
                self._rename(step.loop.variables, step.loop.initial)
            else:
                operands = {read: self.bound[read] for read in step.reads}
                self._add(Instance(step.output, operands, job=step.in_iteration(self.iterations)))
            self._unbind(self._ending[self._done])
            if isinstance(step, Job):
                return step
        return None

    def decide(self, converged: bool) -> list[int]:
        """Repeat or leave the loop. Returns the instances to load: its count and its verdict."""
        end = self.template.script[self._done]
        assert isinstance(end, LoopEnd)
        loop, ending = end.loop, self._ending[self._done + 1]
        if not converged and self.iterations[-1] < loop.max_iter:
            self.iterations[-1] += 1
            state = [self.bound[matrix] for matrix in loop.following]
            self._unbind(m for m in ending if self.template.lifetimes[m][0] >= end.start)
            self._bind(zip(loop.variables, state, strict=True))
            self._unbind(m for m in loop.variables if self.template.lifetimes[m][1] == end.start)
            self._done = end.start
            return []
        if not converged and loop.verdict is not None:
            self.unconverged.add(loop.origin)
        if loop.warning and (repeats := self.iterations[-1] - 1):
            self.warnings.add(f"{loop.origin}: {loop.warning.replace('{count}', str(repeats))}")
        facts = np.array(self.iterations.pop(), np.int64), np.array(converged)
        loaded = []
        for slot, matrix in loop.results.items():
            if slot < len(loop.following):
                self._rename([matrix], [loop.following[slot]])
            else:
                self._add(Instance(matrix, {}, ArraySource(facts[slot - len(loop.following)])))
                loaded.append(self.bound[matrix])
        self._done += 1
        self._unbind(ending)
        return loaded

    def _add(self, instance: Instance) -> None:
        self._bind([(instance.matrix, len(self.instances))])
        self.instances.append(instance)

    def _rename(self, names: Iterable[int], matrices: Iterable[int]) -> None:
        self._bind(zip(names, [self.bound[matrix] for matrix in matrices], strict=True))

    def _bind(self, pairs: Iterable[tuple[int, int]]) -> None:
        for matrix, instance in pairs:
            self.bound[matrix] = instance
            self._names[instance] += 1

    def _unbind(self, matrices: Iterable[int]) -> None:
        for matrix in matrices:
            if (instance := self.bound.pop(matrix, None)) is not None:
                self._names[instance] -= 1
                self._released.append(instance)
