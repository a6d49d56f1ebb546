"""How the nodes get at each input. The time model and the runtime both ask here.

A *streamed* input is read from its file by each task that needs it, and takes no room. Any other
is *loaded* first: the nodes read it once, and hold its tiles like those of a result.
"""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Layout
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.grid import Grid, Index, Mask, even_cuts


def streamed_inputs(layout: Layout, room_bytes: float) -> frozenset[int]:
    """Those that are read only once, and those that do not fit in `room_bytes` beside the others.

    `room_bytes` is what all nodes together have left for inputs, in memory and on disk.
    """
    template, reads = layout.template, defaultdict[int, float](float)
    for job, factors in zip(template.jobs, layout.read_factors, strict=True):
        for matrix, factor in factors.items():
            reads[matrix] += factor * job.runs
    streamed = streamable_inputs(template)
    room_bytes -= sum(
        template.matrices[m].nbytes for m in range(len(template.inputs)) if m not in streamed
    )
    for matrix in sorted(streamed, key=lambda matrix: -reads[matrix]):
        if reads[matrix] > 1 and (nbytes := template.matrices[matrix].nbytes) <= room_bytes:
            streamed.remove(matrix)
            room_bytes -= nbytes
    return frozenset(streamed)


def streamable_inputs(template: Template) -> set[int]:
    """The files, and placeholders for files, that only jobs read."""
    named = set(template.outputs.values())
    for loop in template.loops:
        named |= {*loop.initial, *loop.following, *([] if loop.verdict is None else [loop.verdict])}
    return {
        matrix
        for matrix, leaf in enumerate(template.inputs)
        if isinstance(leaf.source, WatchedSource | None) and matrix not in named
    }


def load_groups(source: WatchedSource, grid: Grid, wanted: Mask, count: int) -> list[list[Index]]:
    """The wanted (row, column) tiles in at most `count` groups, in the order of the file.

    One task loads each group, so no two groups should need the same bytes.
    """
    rows = np.flatnonzero(wanted.any(axis=1))
    cuts = even_cuts(len(rows), min(count, len(rows)))
    return [
        [(int(row), int(column)) for row in rows[start:stop] for column in wanted[row].nonzero()[0]]
        for start, stop in pairwise(cuts)
    ]
