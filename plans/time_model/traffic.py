"""The requests and bytes that pass between the nodes and a bucket."""

import math

from cumulon.plans.physical.layout import Layout
from cumulon.tiles.formats.writing import REGION_BYTES
from cumulon.tiles.io.traffic import Traffic

RANGE_BYTES = 16 * 2**20
"""The most that one request reads of an input."""
RANGES_AT_ONCE = 4
"""For one task."""
PACK_BYTES = 16 * 2**20
"""Synced tiles are packed into objects of about this size."""
REQUEST_WEIGHT = 0.1
"""Requests cost about this share of what a node does while they arrive, even if that time is hidden
behind its work. It only weighs layouts; no bill depends on it."""


def input_traffic(layout: Layout, streamed: frozenset[int]) -> Traffic:
    """To read the inputs that are files, or placeholders for files."""
    template, requests, nbytes = layout.template, 0.0, 0.0
    for job, split, factors in zip(template.jobs, layout.splits, layout.read_factors, strict=True):
        for matrix in streamed.intersection(factors):
            job_bytes = factors[matrix] * template.matrices[matrix].nbytes
            requests += job.runs * split.tasks * math.ceil(job_bytes / split.tasks / RANGE_BYTES)
            nbytes += job.runs * job_bytes
    for matrix, leaf in enumerate(template.inputs):
        if matrix not in streamed and not (leaf.source and leaf.source.on_driver):
            requests += math.ceil(template.matrices[matrix].nbytes / RANGE_BYTES)
            nbytes += template.matrices[matrix].nbytes
    return Traffic(round(requests), bytes_read=round(nbytes))


def output_traffic(layout: Layout) -> Traffic:
    sizes = [layout.template.matrices[m].nbytes for m in layout.template.outputs.values()]
    return Traffic(sum(math.ceil(size / REGION_BYTES) for size in sizes), bytes_written=sum(sizes))


def pack_count(layout: Layout, matrix: int, holders: int) -> int:
    """The objects of a synced matrix whose tiles are spread over so many nodes."""
    tiles, nbytes = layout.extent(matrix)
    holders, tiles_in_a_pack = min(holders, tiles), max(PACK_BYTES * tiles // max(nbytes, 1), 1)
    return min(holders * math.ceil(tiles / holders / tiles_in_a_pack), tiles)
