"""The disk that each node of a run needs, for the tiles that its memory cannot hold."""

import math
from dataclasses import dataclass

from cumulon.tiles.errors import real_number

GB = 2**30
"""As clouds count disks."""
SYSTEM_GB = 5
"""Of each disk, for the system and the packages."""
USUAL_DISK_GB, MAX_DISK_GB = 50, 16_384
HEAD_DISK_GB = 16
"""The machine that only holds the scheduler has no tiles."""
MAX_TILE_DISK_BYTES = (MAX_DISK_GB - SYSTEM_GB) * GB
USUAL_TILE_DISK_BYTES = (USUAL_DISK_GB - SYSTEM_GB) * GB
MIB = 2**20
USUAL_DISK_BYTES_PER_SECOND, MAX_DISK_BYTES_PER_SECOND = 125.0 * MIB, 750.0 * MIB
"""Of a gp3 disk: what its price includes, and the most that needs no further IOPS."""
SURVIVING_SHARE = 1 / 4
"""Without primary nodes, disks are sized so that this share of the nodes can hold all tiles."""
HEADROOM_RATIO = 1.5
"""For uneven shares, estimates that are too low, and what a run keeps to shorten a recovery."""


@dataclass(frozen=True)
class Storage:
    """The most bytes of tiles that a program needs at once. Streamed inputs take no room."""

    peak_bytes: float
    mirrored_peak_bytes: float
    """With a second copy of each result, as several primary nodes keep if they are the store."""
    spool_bytes: float = 0
    """The temporary files of one node's streams."""
    working_bytes: float | None = None
    """What tasks and transfers take of one node's memory. By default, the most that they may."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            real_number(f"the storage's {name}", value or 0, 0)

    def least_disk_gb(self, nodes: int, store_memory_bytes: float) -> int:
        """If so many nodes hold everything: the primary nodes or, without any, the others."""
        return self._disk_gb(self._share_bytes(nodes) - store_memory_bytes)

    def disk_gb(self, primary: int, transient: int, store_memory_bytes: float) -> int:
        """What to rent for each node. The transient nodes may cache all that they read."""
        left = nodes_left(primary, transient)
        node_bytes = max(self._share_bytes(left), transient and self.peak_bytes / transient)
        wanted_gb = self._disk_gb(HEADROOM_RATIO * node_bytes - store_memory_bytes)
        return min(max(wanted_gb, USUAL_DISK_GB), MAX_DISK_GB)

    def _share_bytes(self, nodes: int) -> float:
        return (self.peak_bytes if nodes == 1 else self.mirrored_peak_bytes) / nodes

    def _disk_gb(self, tile_bytes: float) -> int:
        return SYSTEM_GB + math.ceil((max(tile_bytes, 0) + self.spool_bytes) / GB)


def nodes_left(primary: int, transient: int) -> int:
    """Those that must have room for all tiles after a hit."""
    return primary or math.ceil(SURVIVING_SHARE * transient)
