"""Guesses of a program's time on every machine type and node count, which learn from real timings.

Laying a program out takes milliseconds for each cluster, and a catalogue has tens of thousands of
clusters. So a formula guesses them all, and its errors on the few that were laid out are carried
over to similar clusters, by Gaussian process regression.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.bounded_evaluation import sparse_steps
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.splitter import Splitter
from cumulon.plans.time_model.storage import resident_bytes
from cumulon.tiles.grid import Floats, Mask
from cumulon.tiles.units import SECONDS_PER_HOUR

TILE_SHARE, SPARSE_TILE_SHARE = 0.85, 0.3
"""Roughly what a node's memory leaves for tiles. Sparse tasks are given all that they may need."""
FIXED_SECONDS = 2.0
OPTIMISM = 0.5
"""How much faster than the formula a new kind of cluster may be hoped to be, as a logarithm."""
LEAST_SHARE = 0.9
"""Of the formula's time. Hardly any layout is faster."""
NOISE = 0.02
"""The variance of one timing about the trend, over that of the trend: tasks come in whole waves."""
_ONE_NODE = ClusterSize(1, 0)


def undominated(machines: Sequence[Machine], prices: Floats) -> Mask:
    """Those that no other type of as many slots beats in every respect. NaN is not for rent."""
    merits = np.column_stack([-prices, _rates(machines), [m.memory_bytes for m in machines]])
    slots, kept = np.array([m.slots for m in machines]), np.zeros(len(machines), bool)
    for count in np.unique(slots):
        group = np.flatnonzero((slots == count) & ~np.isnan(prices))
        is_no_worse = (merits[group, None] >= merits[group]).all(axis=2)
        # Of two equals, the first stays.
        beats = is_no_worse & (~is_no_worse.T | (group[:, None] < group))
        kept[group] = ~beats.any(axis=0)
    return kept


class TypeEstimates:
    """Arrays run over the machines, and then the counts."""

    def __init__(self, template: Template, machines: Sequence[Machine], counts: Floats) -> None:
        needs = _Needs.of(template, max(machines, key=lambda machine: machine.memory_bytes))
        flops, elements, network = _rates(machines).T[:, :, None] * counts
        slots, memory_bytes, disk = np.array(list(map(_sizes, machines))).T[:, :, None]
        computing = needs.dense_flops / flops + needs.other_elements / elements
        from_peers = (1 - 1 / counts) / network
        room_share = needs.tile_share * memory_bytes * counts / needs.resident_bytes
        kept = needs.input_bytes / network + computing + needs.reread_bytes * from_peers
        streamed = np.maximum(computing, (needs.input_bytes + needs.reread_bytes) / network)
        seconds = np.where((room_share > 1) & (needs.reread_bytes > 0), kept, streamed)
        seconds += needs.result_read_bytes * from_peers + FIXED_SECONDS
        seconds += machines[0].task_seconds * sum(job.runs for job in template.jobs)
        self._formula_hours = seconds / SECONDS_PER_HOUR
        self.least_hours = LEAST_SHARE * self._formula_hours
        # The formula hopes that nothing goes through a disk. Its error is counted in units that
        # include the time which that would take.
        read_bytes = needs.input_bytes + needs.reread_bytes + needs.result_read_bytes
        spilling = (1 - room_share).clip(0) * read_bytes / (disk * counts)
        self._unit_hours = (seconds + spilling) / SECONDS_PER_HOUR
        # Clusters are alike if these differ by well under 1.
        features = np.broadcast_arrays(
            np.tanh(2 * np.log(room_share)),
            np.log(memory_bytes / slots),
            np.log(slots * counts) / 2.5,
            np.log(slots) / 2.5,
            np.log(network / flops) / 2,
            np.log(counts) / 1.5,
        )
        self._features = np.reshape(features, (len(features), -1))
        self._cells: list[int] = []
        self._likeness: list[Floats] = []
        self._errors: list[tuple[float, float]] = []

    def learn(self, machine: int, count: int, hours: float, other_cost: float) -> None:
        """`other_cost` is the part of the bill that is not for the nodes' time."""
        cell = int(np.ravel_multi_index((machine, count), self._formula_hours.shape))
        distances = ((self._features - self._features[:, [cell]]) ** 2).sum(axis=0)
        error = (hours - self._formula_hours.flat[cell]) / self._unit_hours.flat[cell]
        self._cells.append(cell)
        self._likeness.append(np.exp(-distances / 2))
        self._errors.append((error, other_cost))

    def guesses(self, hope: float) -> tuple[Floats, Floats]:
        """The hours and the other costs. With a `hope` of 1, a cluster that is like none of those
        timed is as fast as the formula says, or faster. With 0, it is as far off as they were."""
        formula = self._formula_hours
        if not self._cells:
            return formula.copy(), np.zeros_like(formula)
        likeness, errors = np.array(self._likeness), np.array(self._errors)
        least = np.minimum(errors.min(axis=0), 0)
        prior = hope * least + (1 - hope) * np.median(errors, axis=0)
        gram = likeness[:, self._cells] + NOISE * np.eye(len(errors))
        learnt = prior + likeness.T @ np.linalg.solve(gram, errors - prior)
        error, other_cost = learnt.clip(least, errors.max(axis=0)).T.reshape(2, *formula.shape)
        novelty = np.sqrt(1 - likeness.max(axis=0).clip(0, 1) ** 2).reshape(formula.shape)
        hours = np.maximum(formula + error * self._unit_hours, self.least_hours)
        return hours * np.exp(-hope * OPTIMISM * novelty), other_cost


class _Needs(NamedTuple):
    dense_flops: float
    other_elements: float
    """All other work, as element-wise steps that take as long."""
    input_bytes: float
    reread_bytes: float
    """Of the inputs, after their first reading."""
    result_read_bytes: float
    resident_bytes: float
    tile_share: float
    """Of a node's memory."""

    @classmethod
    def of(cls, template: Template, largest: Machine) -> "_Needs":
        core = replace(largest.with_slots(1), task_seconds=1e-9, tile_seconds=1e-12, task_spread=0)
        timed = Splitter(template, core).fastest(candidate_tilings(template, 1, None), _ONE_NODE)
        free_flops = Splitter(template, replace(core, flops_per_second=1e30))
        other_seconds = free_flops.measure(timed.layout, _ONE_NODE).seconds
        inputs, sizes = len(template.inputs), [matrix.nbytes for matrix in template.matrices]
        reads = Counter[int]()
        for job in template.jobs:
            reads.update(dict.fromkeys(job.reads, job.runs))
        read_once = {matrix for matrix in range(inputs) if reads[matrix] <= 1}
        # The largest machine's layout may spend memory on partial sums, which others do without.
        lean = Layout(template, timed.layout.tiling, (Split(1, 1, 1),) * len(template.jobs))
        return cls(
            max(timed.seconds - other_seconds, 0) * core.flops_per_second,
            other_seconds * core.elements_per_second,
            sum(sizes[:inputs]),
            sum((n - 1) * sizes[matrix] for matrix, n in reads.items() if matrix < inputs),
            sum(n * sizes[matrix] for matrix, n in reads.items() if matrix >= inputs),
            max(resident_bytes(lean, streamed=read_once), 1),
            SPARSE_TILE_SHARE if any(map(sparse_steps, template.jobs)) else TILE_SHARE,
        )


def _sizes(machine: Machine) -> tuple[float, float, float]:
    disk_rate = machine.max_disk_bytes_per_second or machine.disk_bytes_per_second
    return machine.slots, machine.memory_bytes, disk_rate or math.inf


def _rates(machines: Sequence[Machine]) -> Floats:
    return np.array(
        [(m.flops_per_second, m.elements_per_second, m.network_bytes_per_second) for m in machines]
    )
