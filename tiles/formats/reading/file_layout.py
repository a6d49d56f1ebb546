"""How a matrix lies in its files, and what reading blocks of it therefore costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Cuts, Grid, Shape

MAX_STREAM_BYTES = 2**28
USUAL_RANGE_BYTES, MAX_RANGE_BYTES = 2**23, 2**24
LEAST_RANGE_BYTES = 2**19
"""Where many ranges are needed side by side. Smaller ones would cost more than spooling does."""
MAX_SPOOL_BYTES = 2**31
"""Ranges shrink, as far as they may, to keep a band below this."""
REQUEST_WEIGHT_BYTES = 2**22
"""A request to S3 costs about as much time and money as reading this much more with it."""
_PAGE_ROWS, _PAGED_ROWS = 2**16, 2**18
"""About the rows that wait while a large band is read by pages: as values, and also as bytes."""


class Sizes(NamedTuple):
    """How a stream shares out its memory. The rest is for decoding."""

    range_bytes: int
    ahead_bytes: float
    held_bytes: float

    @classmethod
    def within(cls, memory_bytes: float) -> "Sizes":
        memory_bytes = min(memory_bytes, MAX_STREAM_BYTES)
        usual = min(max(memory_bytes / 8, USUAL_RANGE_BYTES), MAX_RANGE_BYTES)
        return cls(
            max(int(min(usual, memory_bytes / 4)), 8), memory_bytes / 2, memory_bytes * 3 / 8
        )

    def side_by_side(self, count: int, room_bytes: float) -> int:
        """The size of each of so many ranges."""
        return int(min(max(room_bytes / max(count, 1), LEAST_RANGE_BYTES), self.range_bytes))


def gap_bytes(is_local: bool) -> int:
    """Reading across a gap of this size is quicker than asking for what lies on either side."""
    return 2**14 if is_local else 2**20


class ReadCost(NamedTuple):
    """Numbers, or arrays of them."""

    requests: Any = 0.0
    bytes_read: Any = 0.0

    @property
    def weight(self) -> Any:
        """Both in one number of bytes, by which ways of reading can be compared."""
        return self.bytes_read + self.requests * REQUEST_WEIGHT_BYTES

    def plus(self, other: "ReadCost", times: Any = 1) -> "ReadCost":
        return ReadCost(*(own + times * more for own, more in zip(self, other, strict=True)))


@dataclass(frozen=True, eq=False)
class FileLayout:
    shape: Shape
    cell_bytes: float
    """In memory."""
    stored_bytes: float
    is_local: bool
    request_bytes: float
    """In one request, on average, when all of it is read."""
    row_cuts: NDArray[np.int64] | None = None
    """Where reading can begin without waste. None if it can anywhere."""
    column_cuts: NDArray[np.int64] | None = None
    stops_anywhere: bool = False
    """Otherwise reading goes on to the next row cut."""
    is_chunked: bool = False
    """Otherwise all the wanted columns between two row cuts are read together."""
    order: str | None = None
    """Either "C" or "F" for plain cells, of which each row or each column is contiguous."""
    opening_requests: float = 0
    """By each task."""

    @classmethod
    def of_cells(
        cls, shape: Shape, itemsize: float, order: str, is_local: bool, sizes: Sizes
    ) -> "FileLayout":
        line_bytes = max(shape[order == "C"] * itemsize, 1)
        if line_bytes <= sizes.range_bytes:
            request_bytes = sizes.range_bytes // line_bytes * line_bytes
        else:
            request_bytes = line_bytes / math.ceil(line_bytes / sizes.range_bytes)
        return cls(
            shape, itemsize, math.prod(shape) * itemsize, is_local, request_bytes, order=order
        )

    @classmethod
    def stacked(cls, parts: Sequence["FileLayout"]) -> "FileLayout":
        """Of files, one below the other, that are laid out much like the first."""
        first, stored_bytes = parts[0], sum(part.stored_bytes for part in parts)
        tops = np.cumsum([0, *(part.shape[0] for part in parts)])
        requests = sum(
            _requests(p.stored_bytes, p.request_bytes) + p.opening_requests for p in parts
        )
        cuts = [
            top + p.row_cuts for top, p in zip(tops, parts, strict=False) if p.row_cuts is not None
        ]
        return replace(
            first,
            shape=(int(tops[-1]), first.shape[1]),
            stored_bytes=stored_bytes,
            request_bytes=stored_bytes / max(requests, 1),
            row_cuts=np.unique(np.concatenate(cuts)) if len(cuts) == len(parts) else None,
            opening_requests=0,
        )

    def cost(self, grid: Grid, row_groups: Any = 1, column_groups: Any = 1) -> ReadCost:
        """Of one pass by tasks that each read a block of tiles. The counts may be arrays."""
        tasks = np.multiply(row_groups, column_groups)
        nbytes = self.stored_bytes * _times_read(grid.columns, column_groups, self.column_cuts)
        nbytes = nbytes * _times_read(grid.rows, row_groups, self.row_cuts, self.stops_anywhere)
        if self.is_local or not self.stored_bytes:
            return ReadCost(0.0 * tasks, nbytes)
        least_requests: Any = 0
        if self.order:
            lines = self.shape[self.order == "F"]
            pieces = np.asarray(row_groups if self.order == "F" else column_groups)
            line_bytes = self.stored_bytes / lines
            # One range takes in several lines, and the gaps between them, if those are small.
            is_gap_small = line_bytes * (1 - 1 / pieces) <= gap_bytes(is_local=False)
            together = np.where(is_gap_small, max(self.request_bytes / line_bytes, 1), 1)
            nbytes = nbytes * (1 + (pieces - 1) * (1 - 1 / together))
            each = _requests(line_bytes / pieces, self.request_bytes)
            least_requests = lines / together * pieces * each
        requests = _requests(nbytes / tasks, self.request_bytes) * tasks
        return ReadCost(
            np.maximum(requests, least_requests) + tasks * self.opening_requests, nbytes
        )

    def waiting_bytes(
        self, tile: Shape, block: tuple[Any, Any], goes_across: bool, sizes: Sizes
    ) -> Any:
        """About the most that a stream has read but not yet given, in memory and on disk.

        A task reads a `block` of so many rows and columns, which may be arrays. It takes a row of
        tiles at a time or, if it `goes_across`, a column of them.
        """
        at_once = (block[0], tile[1]) if goes_across else (tile[0], block[1])
        if self.order:
            along = int(self.order == "C")
            lines, line_bytes = at_once[1 - along], block[along] * self.cell_bytes
            each = np.where(
                line_bytes <= 2 * sizes.range_bytes,
                line_bytes,
                np.clip(
                    MAX_SPOOL_BYTES / np.maximum(lines, 1), LEAST_RANGE_BYTES, sizes.range_bytes
                ),
            )
            return lines * each * (tile[along] < block[along]) * (not self.is_local)
        height, width = map(_longest, (self.row_cuts, self.column_cuts))
        if self.is_chunked:
            # Only the chunks that reach into the next row or column of tiles wait for long.
            edge, step = (width, tile[1]) if goes_across else (height, tile[0])
            return (step % edge > 0) * edge * block[not goes_across] * self.cell_bytes
        rows = height
        if self.stops_anywhere:
            rows = min(height, _PAGE_ROWS if self.is_local else _PAGED_ROWS)
        rows = np.minimum(rows + at_once[0] * (tile[1] < block[1]), block[0])
        return rows * block[1] * self.cell_bytes


def _longest(cuts: NDArray[np.int64] | None) -> int:
    return 1 if cuts is None else int(np.diff(cuts).max(initial=1))


def _requests(nbytes: Any, request_bytes: float) -> Any:
    # Less a hair, so that rounding adds no request.
    return np.ceil(nbytes / max(request_bytes, 1) - 1e-9)


def _times_read(
    tile_cuts: Cuts, groups: Any, file_cuts: NDArray[np.int64] | None, stops_anywhere: bool = False
) -> Any:
    """How often an axis is read, if each group of tiles is widened to the file's cuts."""
    if file_cuts is None or not tile_cuts[-1]:
        return np.ones(np.shape(groups))
    counts, places = np.unique(groups, return_inverse=True)
    cuts, times = np.array(tile_cuts), []
    for count in counts.tolist():
        ends = cuts[(len(cuts) - 1) * np.arange(count + 1) // count]
        starts = file_cuts[file_cuts.searchsorted(ends[:-1], "right") - 1]
        stops = ends[1:] if stops_anywhere else file_cuts[file_cuts.searchsorted(ends[1:])]
        times.append((stops - starts).sum() / tile_cuts[-1])
    return np.array(times)[places].reshape(np.shape(groups))
