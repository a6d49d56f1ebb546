"""Large tiles between the processes of a local cluster, copied straight from the holder's memory.

A socket copies a tile twice, through both event loops. Linux's `process_vm_readv` copies it once,
and the holder does nothing. So the holder only lends the tile: it gives its address, and keeps it
in place until the reader hands it back. Where the system refuses such reads, tiles use sockets.
"""

import asyncio
import ctypes
import errno
import os
import sys
from collections import defaultdict
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from cumulon.runtime.backends.dask.transport.private_sockets import SCHEME
from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile

MIN_LENT_BYTES = 2**20
"""Handing a smaller tile back would take longer than sending it."""


class ReadRefused(OSError):
    """The system does not let this process read the other's memory."""


class Loan(NamedTuple):
    number: int
    pid: int
    address: int
    rows: int
    columns: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.columns * np.dtype(self.dtype).itemsize


class Lender:
    """For a worker's event loop."""

    def __init__(self) -> None:
        self._lent: defaultdict[str, dict[int, Tile]] = defaultdict(dict)
        self._numbers = count()

    def lend(self, run: str, tile: AnyTile) -> dict[str, Any] | None:
        """The answer to a reader, or None if the tile is better sent."""
        is_large = isinstance(tile, np.ndarray) and tile.nbytes >= MIN_LENT_BYTES
        if not (is_large and tile.flags.c_contiguous):
            return None
        self._lent[run][number := next(self._numbers)] = tile
        return {"loan": [number, os.getpid(), tile.ctypes.data, *tile.shape, tile.dtype.str]}

    def take_back(self, run: str, number: int) -> dict[str, Any]:
        """What was read counts only if the tile was still in its place."""
        is_intact = self._lent.get(run, {}).pop(number, None) is not None
        return {} if is_intact else {"missing": "the run has ended"}

    def end_run(self, run: str) -> None:
        self._lent.pop(run, None)


class Borrower:
    def __init__(self) -> None:
        self._is_allowed = sys.platform == "linux"

    def may_borrow_from(self, node: str) -> bool:
        return self._is_allowed and node.startswith(f"{SCHEME}://")

    async def read(self, loan: Loan, first_row: int, rows: int) -> Tile:
        """After a refusal, it borrows no more."""
        target = np.empty((min(rows, loan.rows - first_row), loan.columns), loan.dtype)
        try:
            await asyncio.to_thread(
                _copy, loan.pid, loan.address + first_row * loan.row_bytes, target
            )
        except ReadRefused:
            self._is_allowed = False
            raise
        return target


def _copy(pid: int, address: int, target: Tile) -> None:
    done, one = 0, ctypes.c_ulong(1)
    # One call copies at most 2 GiB.
    while left := target.nbytes - done:
        here, there = (
            (ctypes.c_size_t * 2)(at + done, left) for at in (target.ctypes.data, address)
        )
        if (copied := _process_vm_readv()(pid, here, one, there, one, ctypes.c_ulong(0))) < 0:
            code = ctypes.get_errno()
            is_gone = code in (errno.ESRCH, errno.EFAULT)
            raise (OSError if is_gone else ReadRefused)(code, os.strerror(code))
        done += copied


@cache
def _process_vm_readv() -> Any:
    function = ctypes.CDLL(None, use_errno=True).process_vm_readv
    function.restype = ctypes.c_ssize_t
    return function
