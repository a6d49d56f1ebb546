"""Which tiles a node sends and awaits in a batch. It is the same in every iteration."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.physical.layout import Block
from cumulon.plans.physical.lineage import Box
from cumulon.runtime.protocol import BatchOutput

MAX_DIRECT_NODES = 24
"""A small result that involves more nodes goes through relays."""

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
    """Each of the block's tiles, straight to the other nodes that read it."""
    readers, top, bottom, left, right = output.readers[output.readers[:, 0] != node].T
    groups = defaultdict[tuple[int, ...], list[Place]](list)
    for row, column in block.tiles if len(readers) else ():
        reads_it = (top <= row) & (row < bottom) & (left <= column) & (column < right)
        if nodes := sorted(set(readers[reads_it].tolist())):
            groups[tuple(nodes)].append((output.layers[block.part], row, column))
    return [Sending(tiles, nodes) for nodes, tiles in groups.items()]


def relayed_by(node: int, output: BatchOutput) -> list[Sending] | None:
    """What a node passes on once it has it, in order. None if the tiles go straight.

    A sum over all nodes, or a verdict for all, would cost one node a message for each. So they
    form groups, whose first nodes collect their group's tiles, swap them, and hand them out.
    """
    readers = set(output.readers[:, 0].tolist())
    nodes = sorted(readers.union(output.writers.ravel().tolist()))
    if not output.is_small or len(nodes) <= MAX_DIRECT_NODES:
        return None
    if not readers or node not in nodes:
        return []
    size = math.isqrt(len(nodes))
    groups = [nodes[start : start + size] for start in range(0, len(nodes), size)]
    own = groups[nodes.index(node) // size]

    def written_by(writers: Sequence[int]) -> list[Place]:
        places = np.argwhere(np.isin(output.writers, writers)).tolist()
        return [(output.layers[part], row, column) for part, row, column in places]

    if node != own[0]:
        sendings = [Sending(written_by([node]), own[:1])]
    else:
        relays = [each[0] for each in groups if each is not own and not readers.isdisjoint(each)]
        members = [each for each in own[1:] if each in readers]
        sendings = [Sending(written_by(own), relays), Sending(written_by(nodes), members)]
    return [each for each in sendings if each.tiles and each.nodes]
