"""Chooses each job's split, for the shortest time within the memory bound."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.plans.lowering.jobs import INNER, Job
from cumulon.plans.lowering.template import Template
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.physical.bounded_evaluation import sparse_steps
from cumulon.plans.physical.input_access import file_layout, stream_bytes
from cumulon.plans.physical.layout import Layout, Split, read_factors
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.physical.tilings import with_room_for_sparse_tiles
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.job_form import JobForm, job_forms
from cumulon.plans.time_model.storage import NONE_STREAMED, room_for_partial_sums, streamed_for
from cumulon.plans.time_model.task_model import Reads, TaskModel, read_seconds_per_byte
from cumulon.plans.time_model.traffic import REQUEST_WEIGHT
from cumulon.plans.time_model.waves import makespan
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.grid import Floats, Tiling
from cumulon.tiles.units import format_bytes, format_shape

USES_UNTIL_LOCAL = 3
EXPOSURE_PENALTY = 0.1
"""Of a job's time, if no other node reads the results that it reads: they would be lost with it."""

_MODELS: WeakKeyDictionary[Template, Callable[..., TaskModel]] = WeakKeyDictionary()
"""A search has a splitter for each store and count of primary nodes, and they share these."""


class TimedLayout(NamedTuple):
    layout: Layout
    job_seconds: Floats
    task_bytes: list[float]
    streamed: frozenset[int] = NONE_STREAMED

    @property
    def seconds(self) -> float:
        jobs = self.layout.template.jobs
        return float(self.job_seconds @ [job.runs for job in jobs])


class _Choice(NamedTuple):
    split: Split
    seconds: float
    task_bytes: float


class Splitter:
    """Lays out one template for any number of nodes."""

    def __init__(
        self,
        template: Template,
        machine: Machine,
        for_speed: bool = False,
        transient_machine: Machine | None = None,
        policy: StorePolicy = DEFAULT_POLICY,
        moves_files: bool = False,
    ) -> None:
        """`for_speed` assumes data locality, so an input that is read often is soon where it is
        needed. That holds only for runs without a plan, so a price must not assume it.
        With `moves_files`, a workload also counts loading the inputs and saving the outputs."""
        self.moves_files = moves_files
        self.template, self.machine, self._for_speed = template, machine, for_speed
        self.transient_machine, self.policy = transient_machine or machine, policy
        self.task_spread = max(machine.task_spread, self.transient_machine.task_spread)
        self._task_bytes = min(machine.task_memory_bytes, self.transient_machine.task_memory_bytes)
        self._stream_bytes = stream_bytes(self.transient_machine)
        self._forms = job_forms(template)
        # A job on a primary node has that node to itself.
        on_primary = [job.on_primary for job in template.jobs]
        whole_node_bytes = machine.slots * machine.task_memory_bytes
        self._allowed_bytes = np.where(on_primary, whole_node_bytes, self._task_bytes)
        self._reads = [[template.aliases.get(m, m) for m in job.reads] for job in template.jobs]
        uses = Counter[int]()
        for job in template.jobs if for_speed else ():
            uses.update({matrix: job.runs for matrix in job.reads if matrix < len(template.inputs)})
        self._is_local = [
            tuple(uses[m] >= USES_UNTIL_LOCAL for m in reads) for reads in self._reads
        ]
        self._is_made = [tuple(m >= len(template.inputs) for m in j.reads) for j in template.jobs]
        self._model = _MODELS.setdefault(template, lru_cache(1024)(TaskModel))
        self._best = cache(self._best_split)
        self._group = lru_cache(64)(self._group_uncached)

    def slots(self, size: ClusterSize) -> int:
        """Those that share a job."""
        return sum(nodes * machine.slots for machine, nodes in self._nodes_by_machine(size))

    def primary_share(self, size: ClusterSize) -> float:
        """Of a job's tasks, which go to whichever slot is free, and so by speed."""
        if self.policy.storage_primaries and size.transient:
            return 0.0
        speed_ratio = self.transient_machine.flops_per_second / self.machine.flops_per_second
        return size.primary / (size.primary + size.transient * speed_ratio)

    def primary_shares(self, size: ClusterSize, tasks: Floats) -> Floats:
        """For jobs of so many tasks. In a single wave, the primary slots are filled first."""
        share = self.primary_share(size)
        if self.policy.uses_bucket:
            return np.full(len(tasks), share)
        first = np.minimum(size.primary * self.machine.slots / tasks, 1) * (share > 0)
        return np.where(tasks == 1, 1, np.where(tasks <= self.slots(size), first, share))

    def copy_seconds_per_byte(self, size: ClusterSize) -> float:
        """In a sync to the primary store, which its ingress limits."""
        return 1 / (size.primary * self.machine.ingress_bytes_per_second)

    def adding_seconds_per_byte(self, size: ClusterSize) -> float:
        """To add up partial sums: on the primary nodes or, with a bucket, on all."""
        if self.policy.uses_bucket:
            return read_seconds_per_byte(self.transient_machine, size.nodes) / size.nodes
        return 1 / (size.primary * self.machine.store_bytes_per_second)

    def streamed(self, layout: Layout, size: ClusterSize) -> frozenset[int]:
        """The inputs that tasks read from their files."""
        if not self.policy.uses_bucket:
            return NONE_STREAMED
        machine = self.transient_machine if size.transient else self.machine
        return streamed_for(layout, machine, size.nodes)

    def options(
        self, tilings: Iterable[Tiling], size: ClusterSize, to_run: bool = False
    ) -> list[TimedLayout]:
        """The best layouts of each tiling, without and with partial sums, that fit in memory. If
        none is expected to, `to_run` gives the smallest, as `require_fit` allows."""
        options = []
        tilings = with_room_for_sparse_tiles(self.template, list(tilings), self._task_bytes)
        streamed = self._likely_streamed(tilings[0], size)
        for tiling in tilings:
            whole, parts = self._fewest_parts(tiling), self._choose_parts(tiling, size, streamed)
            options.append(self._group(tiling, tuple(whole), size, streamed))
            could_fit = self.fits(options[-1])
            while parts != whole:
                options.append(self._group(tiling, tuple(parts), size, streamed))
                if self.fits(options[-1]) or not could_fit:
                    break
                # A reader holds all parts of a tile at once.
                crowded = np.flatnonzero(self._memory_shares(options[-1]) > 1)
                too_many_parts = {
                    m for job in crowded for m in self._reads[job] if parts[m] > whole[m]
                }
                for matrix in too_many_parts or range(len(parts)):
                    parts[matrix] = max(whole[matrix], 3 * parts[matrix] // 4)
        for at, timed in enumerate(options):
            if (truly := self.streamed(timed.layout, size)) != streamed:
                options[at] = self.measure(timed.layout, size, truly)
        smallest = min(options, key=lambda timed: self._memory_shares(timed).max(initial=0))
        self.require_fit(smallest, to_run)
        return [timed for timed in options if self.fits(timed)] or [smallest]

    def fastest(self, tilings: Iterable[Tiling], size: ClusterSize) -> TimedLayout:
        """The layout for a run that has no plan."""
        inputs = self.template.matrices[: len(self.template.inputs)]
        bucket_rate = size.nodes * self.transient_machine.bucket_speed.node_bytes_per_second

        def seconds(timed: TimedLayout) -> float:
            """A layout must not look faster because it moves its reading to the load stage."""
            loaded = (each.nbytes for at, each in enumerate(inputs) if at not in timed.streamed)
            return timed.seconds + (sum(loaded) / bucket_rate if self.policy.uses_bucket else 0)

        return min(self.options(tilings, size, to_run=True), key=seconds)

    def regroup(
        self, layout: Layout, size: ClusterSize, streamed: frozenset[int] | None = None
    ) -> TimedLayout:
        """Share out the same arithmetic among other nodes: tiles and partial sums stay. So do the
        `streamed` inputs, if they are given."""
        parts = tuple(map(layout.parts, range(len(self.template.matrices))))
        streamed = self.streamed(layout, size) if streamed is None else streamed
        return self._group(layout.tiling, parts, size, streamed)

    def measure(
        self, layout: Layout, size: ClusterSize, streamed: frozenset[int] | None = None
    ) -> TimedLayout:
        """The time and memory of a layout as it is."""
        streamed = self.streamed(layout, size) if streamed is None else streamed
        seconds, task_bytes = [], []
        for at, (form, split) in enumerate(zip(self._forms, layout.splits, strict=True)):
            reads = self._reads_of(at, map(layout.parts, self._reads[at]), streamed)
            model, times = self._timed(form, layout.tiling, size, split, reads)
            seconds.append(times[0])
            task_bytes.append(float(model.memory_bytes(reads.parts)[0]))
        return TimedLayout(layout, np.array(seconds), task_bytes, streamed)

    def fits(self, timed: TimedLayout) -> bool:
        return bool((self._memory_shares(timed) <= 1).all())

    def require_fit(self, timed: TimedLayout, to_run: bool = False) -> None:
        """With `to_run`, a mere estimate refuses nothing: a run measures its sparse tiles, and
        cuts up a task that is too large."""
        shares = self._memory_shares(timed)
        for at in np.flatnonzero(shares > 1) if to_run else ():
            if sparse_steps(job := self.template.jobs[at]):
                shares[at] = _dense_tile_bytes(job, timed.layout.tiling) / self._task_bytes
        if (shares <= 1).all():
            return
        worst = int(shares.argmax())
        job = self.template.jobs[worst]
        origin, need = self.template.matrices[job.output].origin, timed.task_bytes[worst]
        sizes = f"needs {format_bytes(need)} and may use {format_bytes(self._allowed_bytes[worst])}"
        if isinstance(job.bare, Banded) and job.on_primary:
            shape = format_shape(job.gathers[0].operands[0].shape)
            raise TooLargeError(
                f"{origin}: {job.bare.name} of a {shape} matrix runs on one primary node, where it "
                f"{sizes}. Give the node more memory, or use an iterative method"
            )
        raise TooLargeError(
            f"{origin}: a task of job {job.number} {sizes}. Use smaller tiles or more memory"
        )

    def _memory_shares(self, timed: TimedLayout) -> Floats:
        shares: Floats = np.array(timed.task_bytes) / self._allowed_bytes
        return shares

    def _fewest_parts(self, tiling: Tiling) -> list[int]:
        parts = [1] * len(self.template.matrices)
        for job, form in zip(self.template.jobs, self._forms, strict=True):
            parts[job.output] = min(form.fixed[INNER] or 1, tiling.count(form.inner))
        return parts

    def _likely_streamed(self, tiling: Tiling, size: ClusterSize) -> frozenset[int]:
        """Before the splits are known: as if each job read each tile once."""
        unsplit = (Split(1, 1, 1),) * len(self._forms)
        return self.streamed(Layout(self.template, tiling, unsplit), size)

    def _reads_of(self, at: int, parts: Iterable[int], streamed: frozenset[int]) -> Reads:
        files = tuple(
            file_layout(self.template, matrix, self._stream_bytes) if matrix in streamed else None
            for matrix in self._reads[at]
        )
        return Reads(tuple(parts), self._is_local[at], self._is_made[at], files)

    def _choose_parts(
        self, tiling: Tiling, size: ClusterSize, streamed: frozenset[int]
    ) -> list[int]:
        """Settle the partial sums from the last job back: their readers pay for them."""
        template, machine = self.template, self.machine
        per_read_byte = read_seconds_per_byte(machine, size.nodes) / size.nodes
        per_output_byte, room_bytes = self.adding_seconds_per_byte(size), math.inf
        if self.policy.uses_bucket:
            room_bytes = room_for_partial_sums(machine, size)
        else:
            per_output_byte += (1 - self.primary_share(size)) * self.copy_seconds_per_byte(size)
        seconds_per_byte = [0.0] * len(template.matrices)
        for matrix in template.aliases.values():
            seconds_per_byte[matrix] = per_read_byte
        for matrix in template.outputs.values():
            seconds_per_byte[matrix] = per_output_byte
        parts = [1] * len(template.matrices)
        for job, form in zip(reversed(template.jobs), reversed(self._forms), strict=True):
            part_seconds = template.matrices[job.output].nbytes * seconds_per_byte[job.output]
            reads = self._reads_of(job.number - 1, [1] * len(job.reads), streamed)
            most_parts = max(room_bytes / max(template.matrices[job.output].nbytes, 1), 1)
            split = self._best(form, tiling, size, reads, None, part_seconds, most_parts).split
            parts[job.output] = split.inner
            for matrix, factor in read_factors(job, split).items():
                seconds_per_byte[matrix] += (
                    factor * per_read_byte * job.runs / template.matrices[matrix].runs
                )
        return parts

    def _group_uncached(
        self, tiling: Tiling, parts: tuple[int, ...], size: ClusterSize, streamed: frozenset[int]
    ) -> TimedLayout:
        choices = []
        for at, job in enumerate(self.template.jobs):
            reads = self._reads_of(at, (parts[matrix] for matrix in self._reads[at]), streamed)
            choices.append(self._best(self._forms[at], tiling, size, reads, parts[job.output], 0.0))
        return TimedLayout(
            Layout(self.template, tiling, tuple(choice.split for choice in choices)),
            np.array([choice.seconds for choice in choices]),
            [choice.task_bytes for choice in choices],
            streamed,
        )

    def _best_split(
        self,
        form: JobForm,
        tiling: Tiling,
        size: ClusterSize,
        reads: Reads,
        parts: int | None,
        part_seconds: float,
        most_parts: float = math.inf,
    ) -> _Choice:
        """The fastest split that fits in memory or, if none does, the smallest."""
        groups = None, None, parts
        model, seconds = self._timed(form, tiling, size, groups, reads)
        if self._for_speed:
            # Jobs of one task are sent in batches.
            seconds -= (model.tasks == 1) * 0.9 * self.machine.task_seconds
            unread = (1 - 1 / size.nodes) ** model.read_factors[list(reads.is_made)]
            seconds *= 1 + EXPOSURE_PENALTY * (model.tasks > 1) * unread.max(axis=0, initial=0)
        memory = model.memory_bytes(reads.parts)
        fits = memory <= self._task_bytes
        score = np.where(fits, seconds + (model.splits[:, 2] - 1) * part_seconds, np.inf)
        score[model.splits[:, 2] > max(most_parts, model.splits[0, 2])] = np.inf
        if any(reads.streamed):
            score += (
                REQUEST_WEIGHT * model.streaming_seconds(reads) * model.tasks / self.slots(size)
            )
        best = int((score if np.isfinite(score).any() else memory).argmin())
        return _Choice(Split(*model.splits[best].tolist()), float(seconds[best]), memory[best])

    def _timed(
        self,
        form: JobForm,
        tiling: Tiling,
        size: ClusterSize,
        groups: tuple[int | None, ...],
        reads: Reads,
    ) -> tuple[TaskModel, Floats]:
        """The primary machine's model, and the job's seconds for each of its splits."""
        model, slot_groups = self._model(form, tiling, self.machine, *groups), []
        for machine, nodes in self._nodes_by_machine(size):
            theirs = (
                model if machine is self.machine else self._model(form, tiling, machine, *groups)
            )
            slot_groups.append((nodes * machine.slots, theirs.task_seconds(size.nodes, reads)))
        seconds = makespan(model.tasks, slot_groups, self.task_spread) + model.straggling_seconds
        if self.transient_machine is not self.machine and size.primary and model.tasks[0] == 1:
            seconds[0] = model.task_seconds(size.nodes, reads)[0]
        return model, seconds

    def _nodes_by_machine(self, size: ClusterSize) -> list[tuple[Machine, int]]:
        if size.transient and (self.policy.storage_primaries or not size.primary):
            return [(self.transient_machine, size.transient)]
        if size.transient and self.transient_machine is not self.machine:
            return [(self.machine, size.primary), (self.transient_machine, size.transient)]
        return [(self.machine, size.nodes)]


def _dense_tile_bytes(job: Job, tiling: Tiling) -> float:
    """The largest tile of its dense steps, with two temporaries."""
    dense = (visit.step for visit in job.visits if visit.step.density is None)
    sizes = (math.prod(map(tiling.edge, step.shape)) * step.dtype.itemsize for step in dense)
    return 3 * max(sizes, default=0)
