"""Reads the tiles of a task's streamed inputs from their files, ahead of need."""

from collections import defaultdict, deque
from functools import partial

from cumulon.plans.physical.evaluation import Promise, reads_in_order
from cumulon.plans.physical.layout import Block
from cumulon.runtime.protocol import JobBlock
from cumulon.tiles.formats.streaming import TileStream
from cumulon.tiles.grid import Index, Tiling


class InputStreams:
    def __init__(self, piece: JobBlock, tiling: Tiling, block: Block) -> None:
        """`block` is the piece's own, or a part of it."""
        self._inputs = piece.streams
        self._streams: dict[int, TileStream] = {}
        self._numbers: defaultdict[tuple[int, Index], deque[int]] = defaultdict(deque)
        reads = reads_in_order(piece.job, tiling, piece.parts, block) if piece.streams else []
        at_hand = piece.recent or ()
        for matrix, (source, grid, read_ahead_bytes) in piece.streams.items():
            indices = [index for read, index in reads if read == matrix and index not in at_hand]
            regions = [grid.region(*index) for index in indices]
            self._streams[matrix] = TileStream(source, regions, read_ahead_bytes)
            for number, index in enumerate(indices):
                self._numbers[matrix, index].append(number)

    def request(self, matrix: int, index: Index) -> Promise:
        if numbers := self._numbers[matrix, index]:
            return partial(self._streams[matrix].take, numbers.popleft())
        # The task has let go of a tile sooner than the dry run did, and wants it again.
        source, grid, _ = self._inputs[matrix]
        return partial(source.read, grid.region(*index))

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()
