"""The optimizer's estimate of a job's time, in the parts that the duration model corrects."""

from dataclasses import replace

from cumulon.optimizer.model.timing import time_layout
from cumulon.plans.lowering.template import Template
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.preparation import choose_layout
from cumulon.tiles.units import SECONDS_PER_HOUR

Estimate = dict[str, float]
"""Seconds, by what they are spent on."""

START_SECONDS, JOB_SECONDS = 0.05, 0.005
FILE_BYTES_PER_SECOND = 500e6
_RATES = {
    "products": ("flops_per_second",),
    "sparse": ("sparse_flops_per_second",),
    "elements": ("elements_per_second",),
    "store": ("store_bytes_per_second",),
    "network": (
        "network_bytes_per_second",
        "mirror_bytes_per_second",
        "egress_bytes_per_second",
        "ingress_bytes_per_second",
    ),
    "overheads": ("task_seconds", "tile_seconds"),
}


def node_counts_up_to(max_nodes: int) -> list[int]:
    """The sizes on which a job may run: the powers of two, and the maximum."""
    return sorted({max_nodes, *(2**power for power in range(max_nodes.bit_length()))})


def estimate(template: Template, machine: Machine, nodes: int) -> tuple[Estimate, float]:
    """The estimate, and how many times as long it takes if every loop runs to `deadline_iter`."""
    size = ClusterSize(1, nodes - 1)
    layout = choose_layout(template, machine, size, None, None).layout
    template, matrices = layout.template, layout.template.matrices
    parts = {
        "start": START_SECONDS,
        "jobs": JOB_SECONDS * len(template.jobs),
        "inputs": sum(m.nbytes for m in matrices[: len(template.inputs)]) / FILE_BYTES_PER_SECOND,
        "outputs": sum(matrices[m].nbytes for m in template.outputs.values())
        / FILE_BYTES_PER_SECOND,
    }
    if not template.jobs:
        return parts, 1.0
    machine = replace(machine, sparse_flops_per_second=machine.sparse_rate)
    splitter, halved = Splitter(template, machine, for_speed=True), machine.slowed(2)
    timed = splitter.measure(layout, size)
    # A part's seconds are what the job loses when that resource is half as fast.
    for part, names in _RATES.items():
        slower = replace(machine, **{name: getattr(halved, name) for name in names})
        seconds = Splitter(template, slower, for_speed=True).measure(layout, size).seconds
        parts[part] = max(seconds - timed.seconds, 0)
    workload = time_layout(splitter, timed, size)
    parts["waiting"] = max(SECONDS_PER_HOUR * float(workload.full_hours.sum()) - timed.seconds, 0)
    return parts, 1 + workload.overtime_hours / float(workload.alone_hours.sum())
