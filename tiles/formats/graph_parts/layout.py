"""What the reader and the writer of a file of parts agree on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

DOCUMENT_KIND, FORMAT_VERSION = "parts file", 1
MAX_PARTS = 1000
"""A matrix has at most a million tiles."""
LENGTH_BYTES = 8
"""The file ends with the length of its footer."""
POSITION, COUNT, CHECKSUM = np.dtype("<i4"), np.dtype("<i8"), np.dtype("<u8")


@dataclass(frozen=True)
class Footer:
    made_from: str
    """A hash of the graph, its ids and the arguments of `partition`."""
    dtype: str
    cuts: tuple[int, ...]
    ids_bytes: tuple[int, ...]
    """Of the rows' ids and, if the columns have others, of those. It is 0 for none."""
    xxh3: str
    """Of the index: all that lies between the tiles and this."""

    @property
    def section_bytes(self) -> list[int]:
        """Of the order, the tiles' entries, the tiles' checksums, and the ids."""
        tiles, order_bytes = (len(self.cuts) - 1) ** 2, self.cuts[-1] * COUNT.itemsize
        return [order_bytes, tiles * COUNT.itemsize, tiles * CHECKSUM.itemsize, *self.ids_bytes]


def entry_bytes(dtype: np.dtype[Any]) -> int:
    return 2 * POSITION.itemsize + dtype.itemsize
