"""Chooses each job's split, for the shortest time within the memory bound."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.lowering.jobs import INNER, Job
from cumulon.plans.lowering.template import Template
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.physical.bounded_evaluation import sparse_steps
from cumulon.plans.physical.input_access import file_layout, stream_bytes
from cumulon.plans.physical.layout import Layout, Split, read_factors_of
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.physical.tilings import with_room_for_sparse_tiles
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.job_cases import Files, JobCases
from cumulon.plans.time_model.short_jobs import (
    LOOP_JOB_SECONDS,
    are_short,
    scale_of,
    spared_seconds,
)
from cumulon.plans.time_model.storage import (
    NONE_STREAMED,
    room_for_partial_sums,
    room_for_tasks,
    streamed_for,
)
from cumulon.plans.time_model.task_model import TaskModel, read_seconds_per_byte
from cumulon.plans.time_model.task_sizes import Counts, TaskSizes
from cumulon.plans.time_model.traffic import REQUEST_WEIGHT
from cumulon.plans.time_model.waves import makespan
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.grid import Floats, Mask, Tiling
from cumulon.tiles.units import format_bytes, format_shape

TIE_SHARE = 1e-12
"""Scores so close differ only by rounding."""
EXPOSURE_PENALTY = 0.1
"""Of a job's time, if no other node reads the results that it reads: they would be lost with it."""

_IF_POSITIVE_DEFINITE = {
    name: f". If it is positive definite, {advice} runs on all nodes"
    for name, advice in [
        ("solve", 'cm.linalg.solve(a, b, assume_a="pos")'),
        ("inv", 'cm.linalg.solve(a, cm.eye(len(a)), assume_a="pos")'),
        ("slogdet", "2 * np.log(np.diag(np.linalg.cholesky(a))).sum()"),
    ]
}

_split = lru_cache(2**14)(Split)
"""Looking one up is faster than making it."""


class TimedLayout(NamedTuple):
    layout: Layout
    job_seconds: Floats
    task_bytes: list[float]
    streamed: frozenset[int]
    are_short: Mask
    """By job: whether it runs in a batch."""

    @property
    def seconds(self) -> float:
        return float(self.job_seconds @ self.layout.template.job_runs)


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
        in_batches: bool = True,
    ) -> None:
        """`for_speed` assumes data locality, so an input that is read often is soon where it is
        needed. That holds only for runs without a plan, so a price must not assume it.
        With `moves_files`, a workload also counts loading the inputs and saving the outputs.
        Without `in_batches`, every task is a command of its own."""
        self._in_batches = in_batches and policy.allows_batches
        self.moves_files = moves_files
        self.template, self.machine, self._for_speed = template, machine, for_speed
        self.transient_machine, self.policy = transient_machine or machine, policy
        self.task_spread = max(machine.task_spread, self.transient_machine.task_spread)
        self._task_bytes = min(machine.task_memory_bytes, self.transient_machine.task_memory_bytes)
        self._stream_bytes = stream_bytes(self.transient_machine)
        # A job on a primary node has that node to itself.
        on_primary = [job.on_primary for job in template.jobs]
        whole_node_bytes = machine.slots * machine.task_memory_bytes
        self._allowed_bytes = np.where(on_primary, whole_node_bytes, self._task_bytes).tolist()
        self._cases = JobCases.of(template, assumes_locality=for_speed)
        self._model, self._spare = lru_cache(64)(TaskModel), cache(self._spare_bytes)
        self._group = lru_cache(256)(self._group_uncached)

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

    def result_copies(self, size: ClusterSize) -> int:
        """Several primary nodes that are the store, and work alone, keep each result twice."""
        return 1 if self.policy.uses_bucket or size.transient else min(size.primary, 2)

    def streamed(
        self, layout: Layout, size: ClusterSize, task_bytes: Sequence[float] | None = None
    ) -> frozenset[int]:
        """The inputs that tasks read from their files."""
        if not self.policy.uses_bucket:
            return NONE_STREAMED
        machine = self.transient_machine if size.transient else self.machine
        return streamed_for(layout, machine, size.nodes, task_bytes)

    def options(
        self, tilings: Iterable[Tiling], size: ClusterSize, to_run: bool = False
    ) -> list[TimedLayout]:
        """The best layouts of each tiling, without and with partial sums, that fit in memory. If
        none is expected to, `to_run` gives the smallest, as `require_fit` allows."""
        tilings = with_room_for_sparse_tiles(self.template, list(tilings), self._task_bytes)
        streamed = self._likely_streamed(tilings[0], size)
        options = [timed for each in tilings for timed in self._options(each, size, streamed)]
        if fitting := [timed for timed in options if self.fits(timed)]:
            return [self._truly_streamed(timed, size) for timed in fitting]
        smallest = min(options, key=lambda timed: self._memory_shares(timed).max(initial=0))
        self.require_fit(smallest, to_run)
        return [self._truly_streamed(smallest, size)]

    def fastest(self, tilings: Iterable[Tiling], size: ClusterSize) -> TimedLayout:
        """The layout for a run that has no plan."""
        inputs = self.template.matrices[: len(self.template.inputs)]
        bucket_rate = size.nodes * self.transient_machine.bucket_speed.node_bytes_per_second

        def seconds(timed: TimedLayout) -> float:
            """A layout must not look faster because it moves its reading to the load stage."""
            loaded = (each.nbytes for at, each in enumerate(inputs) if at not in timed.streamed)
            loading = sum(loaded) / bucket_rate if self.policy.uses_bucket else 0
            tasks = np.minimum([split.tasks for split in timed.layout.splits], self.machine.slots)
            spare_bytes = self._spare(size, timed.streamed)
            crowding = self._crowding_seconds(tasks * timed.task_bytes, spare_bytes).sum()
            return timed.seconds + loading + float(crowding)

        return min(self.options(tilings, size, to_run=True), key=seconds)

    def regroup(
        self, layout: Layout, size: ClusterSize, streamed: frozenset[int] | None = None
    ) -> TimedLayout:
        """Share out the same arithmetic among other nodes: tiles and partial sums stay. So do the
        `streamed` inputs, if they are given."""
        streamed = self.streamed(layout, size) if streamed is None else streamed
        return self._group(layout.tiling, layout.all_parts, size, streamed)

    def measure(
        self, layout: Layout, size: ClusterSize, streamed: frozenset[int] | None = None
    ) -> TimedLayout:
        """The time and memory of a layout as it is."""
        streamed = self.streamed(layout, size) if streamed is None else streamed
        if not self.template.jobs:
            return TimedLayout(layout, np.zeros(0), [], streamed, np.zeros(0, bool))
        sizes, cases = self._cases.with_splits(layout.tiling, self._files(streamed), layout.splits)
        return self._timed(layout, sizes, self._job_seconds(sizes, size), cases, size, streamed)

    def fits(self, timed: TimedLayout) -> bool:
        return all(map(operator.le, timed.task_bytes, self._allowed_bytes))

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
            hint = _IF_POSITIVE_DEFINITE.get(job.bare.name, "")
            raise TooLargeError(
                f"{origin}: {job.bare.name} of a {shape} matrix runs on one primary node, where it "
                f"{sizes}. Give the node more memory, or use an iterative method{hint}"
            )
        raise TooLargeError(
            f"{origin}: a task of job {job.number} {sizes}. Use smaller tiles or more memory"
        )

    def _options(
        self, tiling: Tiling, size: ClusterSize, streamed: frozenset[int]
    ) -> list[TimedLayout]:
        """Without and with partial sums. They need not fit in memory."""
        whole = list(self._cases.fewest_parts(tiling))
        parts = self._choose_parts(tiling, size, streamed) if self.template.jobs else whole
        options = [self._group(tiling, tuple(whole), size, streamed)]
        could_fit = self.fits(options[0])
        while parts != whole:
            options.append(self._group(tiling, tuple(parts), size, streamed))
            if self.fits(options[-1]) or not could_fit:
                break
            # A reader holds all parts of a tile at once.
            crowded = np.flatnonzero(self._memory_shares(options[-1]) > 1)
            too_many_parts = {
                m for job in crowded for m in self._cases.reads[job] if parts[m] > whole[m]
            }
            for matrix in too_many_parts or range(len(parts)):
                parts[matrix] = max(whole[matrix], 3 * parts[matrix] // 4)
        return options

    def _truly_streamed(self, timed: TimedLayout, size: ClusterSize) -> TimedLayout:
        streamed = self.streamed(timed.layout, size, timed.task_bytes)
        return timed if streamed == timed.streamed else self.measure(timed.layout, size, streamed)

    def _memory_shares(self, timed: TimedLayout) -> Floats:
        shares: Floats = np.array(timed.task_bytes) / self._allowed_bytes
        return shares

    def _likely_streamed(self, tiling: Tiling, size: ClusterSize) -> frozenset[int]:
        """Before the splits are known: as if each job read each tile once, in small tasks."""
        unsplit = (Split(1, 1, 1),) * len(self.template.jobs)
        return self.streamed(Layout(self.template, tiling, unsplit), size, [0] * len(unsplit))

    def _spare_bytes(self, size: ClusterSize, streamed: frozenset[int]) -> float:
        """What a node's tasks and partial sums can take before its tiles spill."""
        machine = self.transient_machine if size.transient else self.machine
        if not (machine.disk_bytes_per_second or self._for_speed):
            return math.inf
        return room_for_tasks(
            self.template, machine, size.nodes, self.result_copies(size), streamed
        )

    def _crowding_seconds(self, held_bytes: Floats, spare_bytes: float) -> Floats:
        """To read back the tiles that a job pushes out of a node's memory by holding so much."""
        rate = self.machine.disk_bytes_per_second or self.machine.network_bytes_per_second
        seconds: Floats = np.maximum(held_bytes - spare_bytes, 0) / rate
        return seconds

    def _files(self, streamed: frozenset[int]) -> Files:
        return tuple((m, file_layout(self.template, m, self._stream_bytes)) for m in streamed)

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
        sizes, cases = self._cases.any_parts(tiling, self._files(streamed))
        scores = self._scores(sizes, size, streamed)[1]
        fastest = _splits_at(sizes, _best_of_each_case(sizes, scores))
        factors_of = read_factors_of(template)
        parts, known = [1] * len(template.matrices), dict[tuple[int, float, float], Split]()
        for job, case in zip(reversed(template.jobs), reversed(cases), strict=True):
            # A price on partial sums cannot unseat a split that has none.
            if (split := fastest[case]).inner > 1:
                nbytes = template.matrices[job.output].nbytes
                most_parts = max(room_bytes / max(nbytes, 1), 1)
                if (key := (case, nbytes * seconds_per_byte[job.output], most_parts)) not in known:
                    known[key] = _best_with_parts_priced(sizes, scores, *key)
                split = known[key]
            parts[job.output] = split.inner
            for matrix, factor in factors_of(job.number, split).items():
                seconds_per_byte[matrix] += (
                    factor * per_read_byte * job.runs / template.matrices[matrix].runs
                )
        return parts

    def _group_uncached(
        self, tiling: Tiling, parts: tuple[int, ...], size: ClusterSize, streamed: frozenset[int]
    ) -> TimedLayout:
        if not self.template.jobs:
            return self.measure(Layout(self.template, tiling, ()), size, streamed)
        sizes, cases = self._cases.with_parts(tiling, self._files(streamed), parts)
        seconds, scores = self._scores(sizes, size, streamed)
        best = _best_of_each_case(sizes, scores)
        splits, best = _splits_at(sizes, best), best[cases]
        layout = Layout(self.template, tiling, tuple([splits[case] for case in cases]))
        return self._timed(layout, sizes, seconds, best, size, streamed)

    def _timed(
        self,
        layout: Layout,
        sizes: TaskSizes,
        seconds: Floats,
        chosen: Any,
        size: ClusterSize,
        streamed: frozenset[int],
    ) -> TimedLayout:
        """`chosen` picks each job's candidate."""
        seconds, short = seconds[chosen], np.zeros(len(layout.splits), bool)
        if self._in_batches and (self._for_speed or self.template.loops):
            short = are_short(layout, seconds, size, streamed, not self._for_speed)
            runs = self.template.job_passes
            if size.nodes > 1 and (repeats := short & (runs > 1)).any():
                again = self._job_seconds(sizes, size, is_repeat_in_batch=True)[chosen]
                seconds = np.where(repeats, again + (seconds - again) / runs, seconds)
            overhead = self.slots(size), self.machine.task_seconds
            seconds = seconds - short * spared_seconds(sizes.tasks[chosen], *overhead)
        return TimedLayout(layout, seconds, sizes.memory_bytes[chosen].tolist(), streamed, short)

    def _scores(
        self, sizes: TaskSizes, size: ClusterSize, streamed: frozenset[int]
    ) -> tuple[Floats, Floats]:
        """For each candidate split: the job's seconds, and a score that is lowest for the best."""
        scores = seconds = self._job_seconds(sizes, size)
        if self._for_speed:
            spared = spared_seconds(sizes.tasks, self.slots(size), self.machine.task_seconds)
            scores = seconds - (seconds <= LOOP_JOB_SECONDS * scale_of(size)) * spared
            unread = (1 - 1 / size.nodes) ** sizes.fewest_reads_of_a_result
            scores *= 1 + EXPOSURE_PENALTY * (sizes.tasks > 1) * unread
        scores = np.where(sizes.memory_bytes <= self._task_bytes, scores, np.inf)
        if math.isfinite(spare_bytes := self._spare(size, streamed)):
            # Partial sums are stored, and their reader holds them again, twice.
            sum_bytes = 3 * (sizes.splits[INNER] > 1) * sizes.tasks * sizes.block_bytes
            held_bytes = np.minimum(sizes.tasks, self.machine.slots) * sizes.memory_bytes
            scores += self._crowding_seconds(held_bytes + sum_bytes / size.nodes, spare_bytes)
        if sizes.streams:
            at, cost = sizes.streams
            streaming_seconds = self._model(sizes, self.machine).streaming_seconds(cost)
            scores[at] += REQUEST_WEIGHT * streaming_seconds * sizes.tasks[at] / self.slots(size)
        return seconds, scores

    def _job_seconds(
        self, sizes: TaskSizes, size: ClusterSize, is_repeat_in_batch: bool = False
    ) -> Floats:
        has_mirrors = size.primary > 1 and not self.policy.uses_bucket
        mirrored = self.primary_share(size) if has_mirrors else 0
        has_caches = all(size) and self.policy.caches_reads and not self.policy.uses_bucket
        # The paper's model, whose profiles have no kernel costs, sends every read anywhere.
        spread = size.nodes, mirrored, 2 if has_caches and self.machine.kernel_costs else 1
        if is_repeat_in_batch:
            # No result is mirrored, and each node has kept the inputs that it reads.
            spread = size.nodes, 0, size.nodes
        slot_groups = [
            (nodes * machine.slots, self._model(sizes, machine).task_seconds(*spread))
            for machine, nodes in self._nodes_by_machine(size)
        ]
        model = self._model(sizes, self.machine)
        seconds = makespan(sizes.tasks, slot_groups, self.task_spread) + model.straggling_seconds
        if self.transient_machine is not self.machine and size.primary:
            return np.where(sizes.tasks == 1, model.task_seconds(*spread), seconds)
        return seconds

    def _nodes_by_machine(self, size: ClusterSize) -> list[tuple[Machine, int]]:
        if size.transient and (self.policy.storage_primaries or not size.primary):
            return [(self.transient_machine, size.transient)]
        if size.transient and self.transient_machine is not self.machine:
            return [(self.machine, size.primary), (self.transient_machine, size.transient)]
        return [(self.machine, size.nodes)]


def _best_of_each_case(sizes: TaskSizes, scores: Floats) -> Counts:
    """The first candidate with the lowest score or, if none fits in memory, the smallest."""
    lowest = np.minimum.reduceat(scores, sizes.starts)
    if lowest.max() == np.inf:
        scores = np.where(sizes.by_candidate(lowest == np.inf), sizes.memory_bytes, scores)
        lowest = np.minimum.reduceat(scores, sizes.starts)
    winners = (scores <= sizes.by_candidate(lowest + TIE_SHARE * abs(lowest))).nonzero()[0]
    firsts: Counts = winners[winners.searchsorted(sizes.starts)]
    return firsts


def _best_with_parts_priced(
    sizes: TaskSizes, scores: Floats, case: int, part_seconds: float, most_parts: float
) -> Split:
    span = sizes.span(case)
    inner = sizes.splits[INNER, span]
    # The candidates are sorted by their partial sums.
    allowed = inner.searchsorted(int(min(max(most_parts, inner[0]), inner[-1])), "right")
    priced = scores[span][:allowed] + (inner[:allowed] - 1) * part_seconds
    if priced[best := priced.argmin()] == np.inf:
        best = sizes.memory_bytes[span].argmin()
    return _split(*sizes.splits[:, span.start + best].tolist())


def _splits_at(sizes: TaskSizes, candidates: Counts) -> list[Split]:
    return list(map(_split, *sizes.splits.take(candidates, axis=1).tolist()))


def _dense_tile_bytes(job: Job, tiling: Tiling) -> float:
    """The largest tile of its dense steps, with two temporaries."""
    dense = (visit.step for visit in job.visits if visit.step.density is None)
    sizes = (math.prod(map(tiling.edge, step.shape)) * step.dtype.itemsize for step in dense)
    return 3 * max(sizes, default=0)
