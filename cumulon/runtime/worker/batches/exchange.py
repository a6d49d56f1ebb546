"""Which tiles a node sends and awaits in a batch. It is the same in every iteration."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.physical.layout import Block
from cumulon.plans.physical.lineage import Box
from cumulon.runtime.protocol import BatchOutput

Place = tuple[int, int, int]
"""A tile's layer, row and column."""


class Sending(NamedTuple):
    tiles: Sequence[Place]
    nodes: Sequence[int]


def awaited_by(node: int, output: BatchOutput, boxes: Sequence[Box]) -> frozenset[Place]:
    """The tiles in the boxes that other nodes write."""
    if output.is_replicated:
        return frozenset()
    return frozenset(
        (output.layers[part], rows.start + i, columns.start + j)
        for rows, columns, _ in boxes
        for part, i, j in np.argwhere(output.writers[:, rows, columns] != node).tolist()
    )


def sent_by(node: int, output: BatchOutput, block: Block) -> list[Sending]:
    """Each of the block's tiles, to the other nodes that read it."""
    readers, top, bottom, left, right = output.readers[output.readers[:, 0] != node].T
    groups = defaultdict[tuple[int, ...], list[Place]](list)
    for row, column in block.tiles if len(readers) else ():
        reads_it = (top <= row) & (row < bottom) & (left <= column) & (column < right)
        if nodes := sorted(set(readers[reads_it].tolist())):
            groups[tuple(nodes)].append((output.layers[block.part], row, column))
    return [Sending(tiles, nodes) for nodes, tiles in groups.items()]
