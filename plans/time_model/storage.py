"""How much the stores must hold."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from cumulon.plans.disks import HEADROOM_RATIO, USUAL_TILE_DISK_BYTES, Storage, nodes_left
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.input_access import (
    is_faster_from_disk,
    parsed_inputs,
    spent_inputs,
    spool_bytes,
    streamed_inputs,
)
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.output_access import streamed_output
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.memory import spare_task_bytes, working_bytes
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.formats.entries.sorting import PIECE_BYTES
from cumulon.tiles.grid import Tiling
from cumulon.tiles.units import format_bytes, format_shape

NONE_STREAMED = frozenset[int]()


def streamed_for(
    layout: Layout, machine: Machine, nodes: int, task_bytes: Sequence[float] | None = None
) -> frozenset[int]:
    """The inputs that a plan with a bucket streams. The results get their room first."""
    inputs = frozenset(range(len(layout.template.inputs)))
    unheld = never_held(layout, inputs, machine, nodes)
    all_bytes = resident_bytes(layout, streamed=unheld - inputs)
    memory_bytes = tile_memory_for(all_bytes / nodes, layout, machine, task_bytes)
    room_bytes = math.inf
    if all_bytes > nodes * memory_bytes:
        node_bytes = memory_bytes + machine.input_disk_bytes
        room_bytes = nodes * node_bytes - live_bytes(layout, streamed=unheld)
    streamed = streamed_inputs(layout, room_bytes)
    to_retile = {matrix for matrix in streamed if is_faster_from_disk(layout, matrix, machine)}
    fits = live_bytes(layout, streamed=streamed - to_retile) * HEADROOM_RATIO <= machine.store_bytes
    return streamed - to_retile if fits else streamed


def tile_memory_for(
    tile_bytes: float, layout: Layout, machine: Machine, task_bytes: Sequence[float] | None = None
) -> float:
    """A node's memory for tiles. If its `tile_bytes` fit whatever the tasks take, that much is
    enough to know, and quicker to tell."""
    if tile_bytes <= machine.store_memory_bytes:
        return machine.store_memory_bytes
    return machine.tile_memory_bytes(working_bytes(layout, machine, task_bytes))


def room_for_tasks(
    template: Template, machine: Machine, nodes: int, result_copies: int, streamed: Collection[int]
) -> float:
    """What a node's tasks may hold together without making tiles spill. It is infinite if their
    size decides nothing: the tiles fit anyway, or they never do."""
    unsplit = Layout(template, Tiling({}), (Split(1, 1, 1),) * len(template.jobs))
    tile_bytes = resident_bytes(unsplit, result_copies, streamed) / nodes
    if tile_bytes <= machine.store_memory_bytes:
        return math.inf
    spare_bytes = spare_task_bytes(template, machine, tile_bytes)
    return spare_bytes if spare_bytes > 0 else math.inf


def room_for_partial_sums(machine: Machine, size: ClusterSize) -> float:
    """With a bucket, for one result: the nodes' memory, but no more than the usual disks of those
    that are left after a hit. So a pass over a large input takes constant space."""
    node_bytes = machine.store_memory_bytes + (machine.disk_bytes or USUAL_TILE_DISK_BYTES)
    left_bytes = nodes_left(*size) * node_bytes / HEADROOM_RATIO
    return min(size.nodes * machine.store_memory_bytes, left_bytes)


def live_bytes(
    layout: Layout,
    result_copies: int = 1,
    rereadable: bool = True,
    streamed: Collection[int] = (),
    spent: Collection[int] = (),
) -> float:
    """The most that is needed at once. Without `rereadable`, files that serve as their own spill
    are left out. `streamed` matrices take no room, and `spent` ones none in their last job."""
    template = layout.template
    nbytes, (made, last) = template.matrix_bytes * layout.all_parts, template.lifetime_columns
    nbytes[len(template.inputs) :] *= result_copies
    nbytes[list(streamed)] = 0
    for number, leaf in enumerate(() if rereadable else template.inputs):
        if getattr(leaf.source, "rereads_cheaply", False):
            nbytes[number] = 0
    freed, positions = last + 1, len(template.script) + 3
    freed[list(spent)] -= 1
    change = np.bincount(made, nbytes, positions) - np.bincount(freed, nbytes, positions)
    held = change.cumsum()
    # A sparse file's pieces are kept until all its tiles are made.
    held[0] += PIECE_BYTES * sum(source.entries for source in parsed_inputs(template))
    return float(held.max())


def resident_bytes(layout: Layout, result_copies: int = 1, streamed: Collection[int] = ()) -> float:
    """The memory in which nothing spills. Disks are sized for `live_bytes`, since a node cannot
    drop a copy of an input that it did not read from the file itself."""
    return live_bytes(layout, result_copies, streamed=streamed, spent=spent_inputs(layout))


def storage_of(
    layout: Layout, machine: Machine, task_bytes: Sequence[float] | None = None
) -> Storage:
    working = working_bytes(layout, machine, task_bytes)
    return Storage(live_bytes(layout), live_bytes(layout, result_copies=2), 0, working)


def storage_beside_bucket(
    layout: Layout,
    streamed: frozenset[int],
    machine: Machine,
    nodes: int,
    task_bytes: Sequence[float] | None = None,
) -> Storage:
    peak_bytes = live_bytes(layout, streamed=never_held(layout, streamed, machine, nodes))
    spool = max((spool_bytes(layout, matrix, machine) for matrix in streamed), default=0)
    working = working_bytes(layout, machine, task_bytes)
    return Storage(peak_bytes, peak_bytes, machine.slots * float(spool), working)


def never_held(
    layout: Layout, streamed: frozenset[int], machine: Machine, nodes: int
) -> frozenset[int]:
    """With a bucket: the streamed inputs, and an output that is written while it is computed."""
    output = streamed_output(layout, nodes * machine.store_memory_bytes)
    return streamed if output is None else streamed | {output}


def require_room(
    layout: Layout,
    primary_store_bytes: float,
    primary: int = 1,
    rereadable: bool = False,
    streamed: Collection[int] = (),
) -> float:
    """After a hit the primary store holds all that is still needed; twice, on several nodes.

    Returns the bytes left over.
    """
    peak_bytes = live_bytes(layout, min(primary, 2), rereadable, streamed)
    if peak_bytes > primary_store_bytes:
        largest = max(layout.template.matrices, key=lambda matrix: matrix.nbytes)
        kind = "dense" if largest.density is None else "sparse"
        raise TooLargeError(
            f"the program needs {format_bytes(peak_bytes)} of tiles at once, and the nodes that "
            f"keep them have {format_bytes(primary_store_bytes)} of memory and free disk. "
            f"The largest is the {kind} {format_shape(largest.shape)} matrix of {largest.origin}"
        )
    return primary_store_bytes - peak_bytes
