"""What passes between the coordinator and the nodes: commands one way, events the other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.jobs import Job
from cumulon.plans.layout import Block
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Grid, Overlap, Tiling
from cumulon.tiles.sources import Source
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store import TileKey

TileId = tuple[int, int, int]
"""(matrix, row, column)"""


class Route(NamedTuple):
    """Where a node finds a tile that it does not hold."""

    home: str | None
    """The node of the reader's own store that holds the tile, or is to cache it."""
    other: str | None
    """The node of the other store that holds it."""


class TileRead(NamedTuple):
    parts: list[tuple[TileKey, Route]]
    """The tile itself, or its partial results in order."""
    merge: str
    """The ufunc that joins them."""


Reads = dict[TileId, TileRead]


@dataclass(frozen=True)
class Load:
    keys: list[TileKey]
    grid: Grid
    source: Source | None
    """None if the tiles come along with the command."""


@dataclass(frozen=True)
class Compute:
    job: Job
    tiling: Tiling
    parts: int
    block: Block
    output: int
    """The instance that it writes."""
    layer: int
    reads: Reads


@dataclass(frozen=True)
class Sync:
    """Store each tile whole on this primary node."""

    reads: Reads


@dataclass(frozen=True)
class Judge:
    """Read a loop's verdict."""

    read: TileRead


@dataclass(frozen=True)
class Write:
    """Write one region of an output file."""

    sink: Sink
    number: int
    dtype: np.dtype[Any]
    pieces: list[tuple[Overlap, TileRead]]


@dataclass(frozen=True)
class Collect:
    """Deliver finished output tiles to the driver. The session does this; it takes no slot."""

    keys: list[TileKey]


@dataclass(frozen=True)
class Survey:
    """List the tiles held."""

    verify: bool = False
    """First read those on disk: where one was damaged, others may be."""


Work = Load | Compute | Sync | Judge | Write | Collect | Survey


@dataclass(frozen=True)
class Command:
    node: str
    attempt: int
    work: Work
    drop: tuple[int, ...] = ()
    """Matrices to forget first."""


@dataclass(frozen=True)
class Finished:
    attempt: int
    crossed_bytes: int = 0
    """What the node has fetched from the other store since it last said."""
    held: list[TileKey] = field(default_factory=list)
    verdict: bool | None = None


@dataclass(frozen=True)
class Delivered:
    """Rows of an output tile. These go to the driver and never reach the coordinator."""

    key: TileKey
    first_row: int
    rows: AnyTile


@dataclass(frozen=True)
class Interrupted:
    """The task could not get a tile, or its node could not be reached. It is not to blame."""

    attempt: int
    cause: str
    crossed_bytes: int = 0


@dataclass(frozen=True)
class Failed:
    """The task raised by itself, and would again."""

    attempt: int
    error: CumulonError


@dataclass(frozen=True)
class NodeLost:
    node: str


Outcome = Finished | Interrupted | Failed
Event = Outcome | NodeLost
