"""Which tiles a node sends and awaits in a batch. It is the same in every iteration."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cumulon.plans.physical.layout import Block
from cumulon.plans.physical.lineage import Box
from cumulon.runtime.protocol import BatchOutput
from cumulon.tiles.grid import Index

Place = tuple[int, int, int]
"""A tile's layer, row and column."""


def awaited_by(node: int, output: BatchOutput, boxes: Sequence[Box]) -> frozenset[Place]:
    """The tiles in the boxes that other nodes write."""
    return frozenset(
        (output.layers[part], rows.start + i, columns.start + j)
        for rows, columns, _ in boxes
        for part, i, j in np.argwhere(output.writers[:, rows, columns] != node).tolist()
    )


def sent_by(node: int, output: BatchOutput, block: Block) -> dict[tuple[int, ...], list[Index]]:
    """The block's tiles that other nodes read, grouped by those nodes."""
    readers, top, bottom, left, right = output.readers[output.readers[:, 0] != node].T
    groups = defaultdict[tuple[int, ...], list[Index]](list)
    for row, column in block.tiles if len(readers) else ():
        reads_it = (top <= row) & (row < bottom) & (left <= column) & (column < right)
        if nodes := sorted(set(readers[reads_it].tolist())):
            groups[tuple(nodes)].append((row, column))
    return groups
