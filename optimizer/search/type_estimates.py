"""Guesses of a program's time on every machine type and node count, which learn from real timings.

Laying a program out takes milliseconds for each cluster, and a catalogue has tens of thousands of
clusters. So a formula guesses them all, and its errors on the few that were laid out are carried
over to similar clusters, by Gaussian process regression.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.splitter import Splitter
from cumulon.tiles.grid import Floats, Mask
from cumulon.tiles.units import SECONDS_PER_HOUR

TILE_MEMORY_SHARE = 0.8
"""Roughly what a node has for tiles."""
FIXED_SECONDS = 2.0
OPTIMISM = 0.15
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
        flops, elements, network = _rates(machines).T[:, :, None] * counts
        slots, memory_bytes = np.array([(m.slots, m.memory_bytes) for m in machines]).T[:, :, None]
        input_bytes, reread_bytes, made_bytes, largest_bytes = _data(template)
        room_bytes = TILE_MEMORY_SHARE * memory_bytes * counts
        held_bytes = 1 + input_bytes * (reread_bytes > 0) + 2 * largest_bytes
        dense_flops, other_elements = _work(template, max(machines, key=lambda m: m.memory_bytes))
        computing = dense_flops / flops + other_elements / elements
        from_peers = (1 - 1 / counts) / network
        kept = input_bytes / network + computing + reread_bytes * from_peers
        streamed = np.maximum(computing, (input_bytes + reread_bytes) / network)
        seconds = np.where((room_bytes > input_bytes) & (reread_bytes > 0), kept, streamed)
        seconds += made_bytes * from_peers + FIXED_SECONDS
        seconds += machines[0].task_seconds * sum(job.runs for job in template.jobs)
        self._formula_hours = seconds / SECONDS_PER_HOUR
        # Clusters are alike if these differ by well under 1.
        features = np.broadcast_arrays(
            np.log(slots * counts) / 2,
            np.log(slots) / 2.5,
            np.log(memory_bytes / slots) / 2,
            np.log(network / flops) / 2,
            np.tanh(2 * np.log(room_bytes / held_bytes)),
            (counts == 1) / 2,
        )
        self._features = np.reshape(features, (len(features), -1)).T
        self._cells: list[int] = []
        self._likeness: list[Floats] = []
        self._errors: list[tuple[float, float]] = []

    def learn(self, machine: int, count: int, hours: float, other_cost: float) -> None:
        """`other_cost` is the part of the bill that is not for the nodes' time."""
        cell = int(np.ravel_multi_index((machine, count), self._formula_hours.shape))
        self._cells.append(cell)
        self._likeness.append(np.exp(-((self._features - self._features[cell]) ** 2).sum(1) / 2))
        self._errors.append((np.log(hours / self._formula_hours.flat[cell]), other_cost))

    def guesses(self, hope: float) -> tuple[Floats, Floats]:
        """The hours and the other costs. With a `hope` of 1, a cluster that is like none of those
        timed is as fast as the formula says, or faster. With 0, it is as far off as they were."""
        if not self._cells:
            return self._formula_hours.copy(), np.zeros_like(self._formula_hours)
        likeness, errors = np.array(self._likeness), np.array(self._errors)
        least = np.minimum(errors.min(axis=0), [0, np.inf])
        prior = hope * least + (1 - hope) * np.median(errors, axis=0)
        gram = likeness[:, self._cells] + NOISE * np.eye(len(errors))
        learnt = prior + likeness.T @ np.linalg.solve(gram, errors - prior)
        log_error, other_cost = learnt.clip(least, errors.max(axis=0)).T
        log_error -= hope * OPTIMISM * np.sqrt(1 - likeness.max(axis=0) ** 2)
        shape = self._formula_hours.shape
        return self._formula_hours * np.exp(log_error).reshape(shape), other_cost.reshape(shape)


def _rates(machines: Sequence[Machine]) -> Floats:
    return np.array(
        [(m.flops_per_second, m.elements_per_second, m.network_bytes_per_second) for m in machines]
    )


def _work(template: Template, largest: Machine) -> tuple[float, float]:
    """The flops of dense products, and all other work as element-wise steps of the same time."""
    core = replace(largest.with_slots(1), task_seconds=1e-9, tile_seconds=1e-12, task_spread=0)
    timed = Splitter(template, core).fastest(candidate_tilings(template, 1, None), _ONE_NODE)
    free_flops = Splitter(template, replace(core, flops_per_second=1e30))
    other_seconds = free_flops.measure(timed.layout, _ONE_NODE).seconds
    dense_seconds = max(timed.seconds - other_seconds, 0)
    return dense_seconds * core.flops_per_second, other_seconds * core.elements_per_second


def _data(template: Template) -> tuple[float, float, float, float]:
    """The bytes of the inputs, of their further reads, of the reads of results, and of the largest
    result."""
    inputs, matrices = len(template.inputs), template.matrices
    reads = [(m, job.runs * matrices[m].nbytes) for job in template.jobs for m in job.reads]
    input_bytes = sum(matrix.nbytes for matrix in matrices[:inputs])
    return (
        input_bytes,
        max(sum(nbytes for matrix, nbytes in reads if matrix < inputs) - input_bytes, 0),
        sum(nbytes for matrix, nbytes in reads if matrix >= inputs),
        max(matrix.nbytes for matrix in matrices[inputs:]),
    )
