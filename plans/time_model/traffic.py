"""The requests and bytes that pass between the nodes and a bucket."""

import math

from cumulon.plans.physical.input_access import loading_cost, stream_bytes, streaming_cost
from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import Machine
from cumulon.tiles.formats.reading.file_layout import ReadCost
from cumulon.tiles.formats.writing import region_bytes
from cumulon.tiles.io.traffic import Traffic

PACK_BYTES = 16 * 2**20
"""Synced tiles are packed up to this size, at which a request's price and latency hardly count."""
MAX_UPLOADS_PER_NODE = 8
RUN_REQUESTS, OUTPUT_REQUESTS, NODE_REQUESTS = 40, 16, 5
"""For each run, output and node: the requests that move no data, as counted with .npy outputs."""
REQUEST_WEIGHT = 0.1
"""Requests cost about this share of what a node does while they arrive, even if that time is hidden
behind its work. It only weighs layouts; no bill depends on it."""


def input_traffic(
    layout: Layout, streamed: frozenset[int], machine: Machine, slots: int
) -> Traffic:
    """To read the inputs that are files, or placeholders for files, with so many slots in all."""
    total, memory_bytes = ReadCost(), stream_bytes(machine)
    for matrix, leaf in enumerate(layout.template.inputs):
        if matrix in streamed:
            total = total.plus(streaming_cost(layout, matrix, memory_bytes))
        elif not (leaf.source and leaf.source.on_driver):
            total = total.plus(loading_cost(layout, matrix, slots, memory_bytes))
    return Traffic(round(float(total.requests)), bytes_read=round(float(total.bytes_read)))


def output_traffic(layout: Layout, machine: Machine) -> Traffic:
    """One request for each region."""
    sizes = [layout.template.matrices[m].nbytes for m in layout.template.outputs.values()]
    regions = (math.ceil(size / region_bytes(machine.task_memory_bytes)) for size in sizes)
    return Traffic(sum(regions), bytes_written=sum(sizes))


def driver_requests(layout: Layout) -> int:
    """To claim and clear the run's folders and to commit its outputs, one after another."""
    return RUN_REQUESTS + OUTPUT_REQUESTS * len(layout.template.outputs)


def pack_count(layout: Layout, matrix: int, holders: int) -> int:
    """The objects of a synced matrix whose tiles are spread over so many nodes."""
    tiles, nbytes = layout.extent(matrix)
    holders, tiles_in_a_pack = min(holders, tiles), max(PACK_BYTES * tiles // max(nbytes, 1), 1)
    return min(holders * math.ceil(tiles / holders / tiles_in_a_pack), tiles)
