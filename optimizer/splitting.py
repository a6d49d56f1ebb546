"""Chooses each job's split, for the shortest time within the memory bound."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.machines import Machine
from cumulon.optimizer.task_model import JobForm, TaskModel, read_seconds_per_byte
from cumulon.plans.layout import Layout, Split, read_factors
from cumulon.plans.template import Template
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.grid import Tiling
from cumulon.tiles.units import format_bytes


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


class Splitter:
    """Lays out one template for any number of nodes of one machine type."""

    def __init__(self, template: Template, machine: Machine) -> None:
        self.template, self.machine = template, machine
        forms: dict[JobForm, JobForm] = {}
        self._forms = [forms.setdefault(form, form) for form in map(JobForm.of, template.jobs)]
        self._model = lru_cache(1024)(TaskModel)
        self._best = cache(self._best_split)

    def options(self, tilings: Iterable[Tiling], size: ClusterSize) -> list[TimedLayout]:
        """The best layouts of each tiling, without and with partial sums, that fit in memory."""
        options = []
        whole = [1] * len(self.template.matrices)
        for tiling in tilings:
            options.append(self._group(tiling, whole, size))
            if (parts := self._choose_parts(tiling, size)) != whole:
                options.append(self._group(tiling, parts, size))
        smallest = min(options, key=lambda timed: max(timed.task_bytes, default=0))
        self.require_fit(smallest)
        return [timed for timed in options if self.fits(timed)]

    def fastest(self, tilings: Iterable[Tiling], size: ClusterSize) -> TimedLayout:
        return min(self.options(tilings, size), key=lambda timed: sum(timed.job_seconds))

    def regroup(self, layout: Layout, size: ClusterSize) -> TimedLayout:
        """Share out the same arithmetic among other nodes: tiles and partial sums stay."""
        parts = [layout.parts(matrix) for matrix in range(len(self.template.matrices))]
        return self._group(layout.tiling, parts, size)

    def measure(self, layout: Layout, size: ClusterSize) -> TimedLayout:
        """The time and memory of a layout as it is."""
        seconds, task_bytes = [], []
        for job, form, split in zip(self.template.jobs, self._forms, layout.splits, strict=True):
            model = self._model(form, layout.tiling, self.machine, *split)
            read_parts = tuple(map(layout.parts, job.reads))
            seconds.append(float(model.job_seconds(size.nodes, read_parts)[0]))
            task_bytes.append(float(model.memory_bytes(read_parts)[0]))
        return TimedLayout(layout, seconds, task_bytes)

    def fits(self, timed: TimedLayout) -> bool:
        return max(timed.task_bytes, default=0) <= self.machine.task_memory_bytes

    def require_fit(self, timed: TimedLayout) -> None:
        if not self.fits(timed):
            job = self.template.jobs[int(np.argmax(timed.task_bytes))]
            raise TooLargeError(
                f"{self.template.matrices[job.output].origin}: a task of job {job.number} needs "
                f"{format_bytes(max(timed.task_bytes))} and may use "
                f"{format_bytes(self.machine.task_memory_bytes)}. Use smaller tiles or more memory"
            )

    def _choose_parts(self, tiling: Tiling, size: ClusterSize) -> list[int]:
        """Settle the partial sums from the last job back: their readers pay for them."""
        template, machine = self.template, self.machine
        per_read_byte = read_seconds_per_byte(machine, size.nodes) / size.nodes
        per_output_byte = (1 - size.primary_share) * copy_seconds_per_byte(machine, size)
        per_output_byte += adding_seconds_per_byte(machine, size)
        seconds_per_byte = [0.0] * len(template.matrices)
        for matrix in template.outputs.values():
            seconds_per_byte[matrix] = per_output_byte
        parts = [1] * len(template.matrices)
        for job, form in zip(reversed(template.jobs), reversed(self._forms), strict=True):
            part_seconds = template.matrices[job.output].nbytes * seconds_per_byte[job.output]
            whole = (1,) * len(job.reads)
            split = self._best(form, tiling, size.nodes, whole, None, part_seconds).split
            parts[job.output] = split.inner
            for matrix, factor in read_factors(job, split).items():
                seconds_per_byte[matrix] += factor * per_read_byte
        return parts

    def _group(self, tiling: Tiling, parts: list[int], size: ClusterSize) -> TimedLayout:
        choices = [
            self._best(
                form, tiling, size.nodes, tuple(parts[m] for m in job.reads), parts[job.output], 0.0
            )
            for job, form in zip(self.template.jobs, self._forms, strict=True)
        ]
        return TimedLayout(
            Layout(self.template, tiling, tuple(choice.split for choice in choices)),
            [choice.seconds for choice in choices],
            [choice.task_bytes for choice in choices],
        )

    def _best_split(
        self,
        form: JobForm,
        tiling: Tiling,
        nodes: int,
        read_parts: tuple[int, ...],
        parts: int | None,
        part_seconds: float,
    ) -> _Choice:
        """The fastest split that fits in memory or, if none does, the smallest."""
        model = self._model(form, tiling, self.machine, inner=parts)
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
