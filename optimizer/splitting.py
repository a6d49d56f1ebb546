"""Chooses the tile size and each job's split, for the shortest time within the memory bound."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.machines import Machine
from cumulon.optimizer.task_model import JobForm, TaskModel, read_seconds_per_byte
from cumulon.plans.jobs import Job
from cumulon.plans.layout import Layout, Split, read_factors
from cumulon.plans.template import Template
from cumulon.tiles.errors import TooLargeError, whole_number
from cumulon.tiles.grid import Tiling
from cumulon.tiles.units import format_bytes

TILE_EDGES = (4096, 2048, 1024, 512, 256)
MAX_TILES = 1_000_000
"""In one matrix."""


class ClusterSize(NamedTuple):
    primary: int
    transient: int

    @property
    def nodes(self) -> int:
        return self.primary + self.transient

    @property
    def primary_share(self) -> float:
        return self.primary / self.nodes


class TimedLayout(NamedTuple):
    layout: Layout
    job_seconds: list[float]
    task_bytes: list[float]


class _Choice(NamedTuple):
    split: Split
    seconds: float
    task_bytes: float


def candidate_tilings(template: Template, tile: int | None = None) -> list[Tiling]:
    """The tilings to choose from; `tile` forces one."""
    edges = TILE_EDGES if tile is None else (whole_number("tile", tile, 1),)
    shapes = {step.shape for job in template.jobs for step, _ in job.steps()}
    shapes |= {matrix.shape for matrix in template.matrices}
    tilings: list[Tiling] = []
    for edge in edges:
        counts = {shape: math.prod(max(-(-n // edge), 1) for n in shape) for shape in shapes}
        (rows, columns), count = max(counts.items(), key=lambda item: item[1])
        if count > MAX_TILES:
            if tilings:
                break
            raise TooLargeError(
                f"a {rows:,} x {columns:,} matrix has {count:,} tiles of edge {edge:,}; "
                f"the limit is {MAX_TILES:,}. Use a larger tile"
            )
        tiling = (Tiling.balanced if tile is None else Tiling.fixed)(template.lengths, edge)
        if tiling not in tilings:
            tilings.append(tiling)
    return tilings


class Splitter:
    """Lays out one template for any number of nodes of one machine type."""

    def __init__(self, template: Template, machine: Machine, tilings: Sequence[Tiling]) -> None:
        self.template, self.machine = template, machine
        self._tilings = list(tilings)
        numbers: dict[JobForm, int] = {}
        self._form_of = [numbers.setdefault(JobForm.of(job), len(numbers)) for job in template.jobs]
        forms = list(numbers)
        self._models = cache(
            lambda at, form, parts: TaskModel(forms[form], tilings[at], machine, inner=parts)
        )
        self._best = cache(self._best_split)

    def choose(self, size: ClusterSize) -> TimedLayout:
        options = [self._split_all(at, size) for at in range(len(self._tilings))]
        if fitting := [timed for timed in options if self.fits(timed)]:
            return min(fitting, key=lambda timed: sum(timed.job_seconds))
        return self.require_fit(min(options, key=lambda timed: max(timed.task_bytes)))

    def require_fit(self, timed: TimedLayout) -> TimedLayout:
        if self.fits(timed):
            return timed
        job = self.template.jobs[int(np.argmax(timed.task_bytes))]
        raise TooLargeError(
            f"{self.template.matrices[job.output].origin}: a task of job {job.number} needs "
            f"{format_bytes(max(timed.task_bytes))} and may use "
            f"{format_bytes(self.machine.task_memory_bytes)}. Use smaller tiles or more memory"
        )

    def regroup(self, layout: Layout, size: ClusterSize) -> TimedLayout:
        """Share out the same arithmetic among other nodes: tiles and partial sums stay."""
        parts = [layout.parts(matrix) for matrix in range(len(self.template.matrices))]
        return self._group(self._tilings.index(layout.tiling), parts, size)

    def measure(self, layout: Layout, size: ClusterSize) -> TimedLayout:
        """The time and memory of a layout as it is."""
        seconds, task_bytes = [], []
        for job, split in zip(self.template.jobs, layout.splits, strict=True):
            model = TaskModel(JobForm.of(job), layout.tiling, self.machine, *split)
            read_parts = tuple(map(layout.parts, job.reads))
            seconds.append(float(model.job_seconds(size.nodes, read_parts)[0]))
            task_bytes.append(float(model.memory_bytes(read_parts)[0]))
        return TimedLayout(layout, seconds, task_bytes)

    def fits(self, timed: TimedLayout) -> bool:
        return max(timed.task_bytes, default=0) <= self.machine.task_memory_bytes

    def _split_all(self, at: int, size: ClusterSize) -> TimedLayout:
        """Settle the partial sums from the last job back: their readers pay for them."""
        template, machine = self.template, self.machine
        per_read_byte = read_seconds_per_byte(machine, size.nodes) / size.nodes
        seconds_per_byte = [0.0] * len(template.matrices)
        for matrix in template.outputs.values():
            seconds_per_byte[matrix] = copy_seconds_per_byte(machine, size) * (
                1 - size.primary_share
            ) + adding_seconds_per_byte(machine, size)
        parts = [1] * len(template.matrices)
        for job in reversed(template.jobs):
            part_seconds = template.matrices[job.output].nbytes * seconds_per_byte[job.output]
            whole = (1,) * len(job.reads)
            split = self._best(at, self._form(job), size.nodes, whole, None, part_seconds).split
            parts[job.output] = split.inner
            for matrix, factor in read_factors(job, split).items():
                seconds_per_byte[matrix] += factor * per_read_byte
        timed = self._group(at, parts, size)
        # Many partial sums can be too much for their reader's memory.
        return timed if self.fits(timed) else self._group(at, [1] * len(parts), size)

    def _group(self, at: int, parts: list[int], size: ClusterSize) -> TimedLayout:
        choices = []
        for job in self.template.jobs:
            read_parts = tuple(parts[matrix] for matrix in job.reads)
            form = self._form(job)
            choices.append(self._best(at, form, size.nodes, read_parts, parts[job.output], 0.0))
        return TimedLayout(
            Layout(self.template, self._tilings[at], tuple(choice.split for choice in choices)),
            [choice.seconds for choice in choices],
            [choice.task_bytes for choice in choices],
        )

    def _form(self, job: Job) -> int:
        return self._form_of[job.number - 1]

    def _best_split(
        self,
        at: int,
        form: int,
        nodes: int,
        read_parts: tuple[int, ...],
        parts: int | None,
        part_seconds: float,
    ) -> _Choice:
        """The fastest split that fits in memory or, if none does, the smallest."""
        model: TaskModel = self._models(at, form, parts)
        seconds, memory = model.job_seconds(nodes, read_parts), model.memory_bytes(read_parts)
        fits = memory <= self.machine.task_memory_bytes
        score = np.where(fits, seconds + (model.splits[:, 2] - 1) * part_seconds, np.inf)
        best = int((score if fits.any() else memory).argmin())
        return _Choice(Split(*model.splits[best].tolist()), float(seconds[best]), memory[best])


def copy_seconds_per_byte(machine: Machine, size: ClusterSize) -> float:
    """In a sync, which the primary store's ingress limits."""
    return 1 / (size.primary * machine.ingress_bytes_per_second)


def adding_seconds_per_byte(machine: Machine, size: ClusterSize) -> float:
    """To add up an output's partial sums on the primary nodes."""
    return 1 / (size.primary * machine.store_bytes_per_second)
