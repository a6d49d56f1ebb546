"""How a node's memory is shared: its tiles get all that a run's tasks and transfers do not need.

The time model, the sizing of disks and the workers all follow this rule.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.bounded_evaluation import sparse_steps
from cumulon.plans.physical.input_access import parsed_inputs, stream_bytes, streamable_inputs
from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.job_cases import JobCases
from cumulon.plans.time_model.traffic import MAX_UPLOADS_PER_NODE, PACK_BYTES
from cumulon.tiles.formats.entries.sorting import SORTING_BYTES
from cumulon.tiles.formats.writing import region_bytes
from cumulon.tiles.grid import Floats, Mask

TASK_MARGIN_RATIO = 1.25
"""For what a sparse task fetches ahead, and the gaps that freed tiles leave in the heap."""
SENT_BYTES_PER_SLOT = 128 * 2**20
"""The batches of an array that the driver sends ahead of need."""

_JOB_KINDS: WeakKeyDictionary[Template, tuple[Mask, Mask]] = WeakKeyDictionary()


def working_bytes(
    layout: Layout,
    machine: Machine,
    task_bytes: Sequence[float] | None = None,
    may_stream: bool = True,
) -> float:
    """The most that a run takes of one node's memory, besides its stored tiles. `task_bytes` has
    the largest task of each job, if that is at hand."""
    template = layout.template
    moving_bytes = machine.slots * _moving_bytes(template, machine)
    if not template.jobs:
        return moving_bytes + _upload_bytes(machine)
    each = _task_bytes(layout) if task_bytes is None else task_bytes
    is_sparse, reads_file = _job_kinds(template)
    # A sparse task may outgrow its estimate, up to the limit that stops it.
    most: Floats = np.maximum(each, is_sparse * machine.task_memory_bytes)
    at_once = np.minimum([split.tasks for split in layout.splits], machine.slots)
    job_bytes = at_once * (
        TASK_MARGIN_RATIO * most + may_stream * reads_file * stream_bytes(machine)
    )
    return max(float(job_bytes.max()), moving_bytes) + _upload_bytes(machine)


def spare_task_bytes(template: Template, machine: Machine, tile_bytes: float) -> float:
    """What a node's tasks may hold together, if so many bytes of tiles are to stay in memory."""
    streams = machine.slots * stream_bytes(machine) * bool(streamable_inputs(template))
    left_bytes = machine.tile_memory_bytes(streams + _upload_bytes(machine)) - tile_bytes
    return left_bytes / TASK_MARGIN_RATIO


def _moving_bytes(template: Template, machine: Machine) -> float:
    """For a task that loads an input or writes an output."""
    sources = [leaf.source for leaf in template.inputs]
    sent = sum(
        m.nbytes for m, s in zip(template.matrices, sources, strict=False) if s and s.on_driver
    )
    written = max(template.matrices[matrix].nbytes for matrix in template.outputs.values())
    parsed = sum(source.entries for source in parsed_inputs(template))
    return max(
        min(TASK_MARGIN_RATIO * machine.task_memory_bytes, SORTING_BYTES * parsed),
        min(SENT_BYTES_PER_SLOT, sent),
        4 * min(region_bytes(machine.task_memory_bytes), written),
        stream_bytes(machine) * any(not (source and source.on_driver) for source in sources),
    )


def _upload_bytes(machine: Machine) -> float:
    """Packs are written beside the tasks, and each is held twice while it is encoded."""
    return 2 * PACK_BYTES * min(machine.slots + 1, MAX_UPLOADS_PER_NODE)


def _job_kinds(template: Template) -> tuple[Mask, Mask]:
    """Whether each job has sparse steps, and whether it may stream an input."""
    if template not in _JOB_KINDS:
        files = streamable_inputs(template)
        _JOB_KINDS[template] = (
            np.array([bool(sparse_steps(job)) for job in template.jobs], bool),
            np.array([not files.isdisjoint(job.reads) for job in template.jobs], bool),
        )
    return _JOB_KINDS[template]


def _task_bytes(layout: Layout) -> Floats:
    sizes, cases = JobCases.of(layout.template, False).with_splits(layout.tiling, (), layout.splits)
    return sizes.memory_bytes[cases]
