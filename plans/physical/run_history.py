"""How far a run has come: a template with its loops unrolled up to now.

Each time a job runs it makes a new instance of its output. Instances are numbered in the order of
making, so without loops they have their matrices' numbers. Stores, lineage and recovery know only
instances. A loop's verdict is given once and never asked for again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import Instruction, LoopBlock, LoopEnd, LoopStart, Template
from cumulon.tiles.sources import ArraySource, Source


class Instance(NamedTuple):
    matrix: int
    operands: dict[int, int]
    """For each matrix that its job reads, the instance."""
    source: Source | None = None
    """If it is loaded."""
    job: Job | None = None
    """If it is computed: its job, as of the iteration that it belongs to."""


class Cursor:
    """A place in a program's script, and which instance each matrix names there."""

    def __init__(
        self, steps: Mapping[int, Instruction], lifetimes: Mapping[int, tuple[int, int]]
    ) -> None:
        """`steps` are some of a script, by how many come before each."""
        self.position = self.instance_count = 0
        self.bound: dict[int, int] = {}
        """The instance of each matrix that is still to be read."""
        self.iterations: list[int] = []
        """Of each open loop, outermost first, counting the one under way."""
        self.unconverged: set[str] = set()
        """The origins of the loops that stopped at their limit."""
        self.warnings: set[str] = set()
        """From the loops that warn if they repeat."""
        self._steps, self._lifetimes = steps, lifetimes
        self._names: Counter[int] = Counter()
        self._released: list[int] = []
        self._ending: defaultdict[int, list[int]] = defaultdict(list)
        for matrix, (_, last) in lifetimes.items():
            self._ending[last].append(matrix)

    def part(self, positions: range) -> "Cursor":
        """A copy that knows only these steps and no past, so that it is small enough to send."""
        steps = {at: self._steps[at] for at in positions}
        matrices = [m for at in positions for m in self._ending.get(at + 1, ())]
        matrices += [
            m for end in steps.values() if isinstance(end, LoopEnd) for m in end.loop.variables
        ]
        copy = Cursor(steps, {m: self._lifetimes[m] for m in matrices})
        copy.position, copy.instance_count = self.position, self.instance_count
        copy.iterations = self.iterations.copy()
        copy._bind(self.bound.items())
        return copy

    def is_needed(self, instance: int) -> bool:
        return self._names[instance] > 0

    def take_released(self) -> list[int]:
        """The instances that some matrix has stopped referring to since the last call."""
        released, self._released = self._released, []
        return released

    def advance(self) -> Instance | LoopBlock | None:
        """Begin the next job, whose result is then the last instance; or reach the end of an
        iteration, which `decide` must follow; or, with None, the end of the steps."""
        while step := self._steps.get(self.position):
            if isinstance(step, LoopEnd):
                return step.loop
            self.position += 1
            if isinstance(step, LoopStart):
                self.iterations.append(1)
                self._rename(step.loop.variables, step.loop.initial)
                self._unbind(self._ending[self.position])
                continue
            operands = {read: self.bound[read] for read in step.reads}
            self._add(
                made := Instance(step.output, operands, job=step.in_iteration(self.iterations))
            )
            self._unbind(self._ending[self.position])
            return made
        return None

    def decide(self, converged: bool) -> dict[int, Instance]:
        """Repeat or leave the loop. Returns the instances to load: its count and its verdict."""
        end = self._steps[self.position]
        assert isinstance(end, LoopEnd)
        loop, ending = end.loop, self._ending[self.position + 1]
        if not converged and self.iterations[-1] < loop.max_iter:
            self.iterations[-1] += 1
            state = [self.bound[matrix] for matrix in loop.following]
            self._unbind(m for m in ending if self._lifetimes[m][0] >= end.start)
            self._bind(zip(loop.variables, state, strict=True))
            self._unbind(m for m in loop.variables if self._lifetimes[m][1] == end.start)
            self.position = end.start
            return {}
        if not converged and loop.verdict is not None:
            self.unconverged.add(loop.origin)
        if loop.warning and (repeats := self.iterations[-1] - 1):
            self.warnings.add(f"{loop.origin}: {loop.warning.replace('{count}', str(repeats))}")
        facts = np.array(self.iterations.pop(), np.int64), np.array(converged)
        loaded = {}
        for slot, matrix in loop.results.items():
            if slot < len(loop.following):
                self._rename([matrix], [loop.following[slot]])
            else:
                fact = Instance(matrix, {}, ArraySource(facts[slot - len(loop.following)]))
                loaded[self.instance_count] = fact
                self._add(fact)
        self.position += 1
        self._unbind(ending)
        return loaded

    def _add(self, instance: Instance) -> None:
        self._bind([(instance.matrix, self.instance_count)])
        self.instance_count += 1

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


class RunHistory(Cursor):
    """A cursor over a whole program, which remembers every instance."""

    def __init__(self, template: Template) -> None:
        super().__init__(dict(enumerate(template.script)), dict(enumerate(template.lifetimes)))
        self.template, self.instances = template, list[Instance]()
        for number, leaf in enumerate(template.inputs):
            self._add(Instance(number, {}, leaf.source))

    @property
    def is_at_end(self) -> bool:
        """Whether the last job has begun."""
        return self.position == len(self.template.script)

    def _add(self, instance: Instance) -> None:
        super()._add(instance)
        self.instances.append(instance)
