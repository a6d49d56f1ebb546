"""What passes between the coordinator and the nodes: commands one way, events the other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cumulon.plans.jobs import Job
from cumulon.plans.layout import Block
from cumulon.runtime.routes import Holdings, TileRead
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Grid, Index, Overlap, Tiling
from cumulon.tiles.sources import Source
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store import Held, TileKey

Role = Literal["primary", "transient"]


class ClusterNode(NamedTuple):
    address: str
    role: Role
    slots: int
    pid: int


class Recopy(NamedTuple):
    """Tiles of a persisted matrix that are down to one copy, and where the next one goes."""

    tiles: frozenset[Index]
    mirror: str


@dataclass(frozen=True)
class Load:
    keys: list[TileKey]
    grid: Grid
    source: Source | None
    """None if the tiles come along with the command."""
    recopy: Recopy | None = None


class Piece(NamedTuple):
    """One task's worth of a job."""

    job: Job
    parts: int
    block: Block
    output: int
    """The instance that it writes."""
    layer: int
    reads: dict[int, list[Holdings]]
    """For each matrix that the job reads."""


@dataclass(frozen=True)
class Compute:
    tiling: Tiling
    pieces: list[Piece]
    """One; or a run of tiny jobs, which would each take longer to send than to do."""


@dataclass(frozen=True)
class Sync:
    """Store each tile on this primary node, and a second copy on its mirror."""

    reads: dict[TileKey, TileRead]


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
    """List the tiles held. It takes no slot."""

    verify: bool = False
    """First read those on disk: where one was damaged, others may be."""
    adopt: tuple[int, int] | None = None
    """First take over the i-th of n shares of the tiles in the work directory."""


@dataclass(frozen=True)
class Forget:
    """Only carries the word to drop, to a node that has long had no other command."""


Work = Load | Compute | Sync | Judge | Write | Collect | Survey | Forget


class Keeping(NamedTuple):
    """Where a node puts its tiles, other than in its own store."""

    mirror: str | None = None
    folder: Path | None = None
    """These two get a primary node's second copies."""
    instead: str | None = None
    """The primary node that gets a transient node's results, if the policy says so."""


class Command(NamedTuple):
    node: str
    attempt: int
    work: Work
    drop: tuple[int, ...] = ()
    """Instances to forget first."""
    keeping: Keeping = Keeping()


@dataclass(frozen=True)
class Finished:
    attempt: int
    crossed_bytes: int = 0
    """What the node has fetched from the other store since it last said."""
    held: Held = field(default_factory=dict)
    verdict: bool | None = None
    sent_bytes: int = 0
    """Of its results, to the primary store."""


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


@dataclass(frozen=True)
class NodeJoined:
    node: ClusterNode


@dataclass(frozen=True)
class Tick:
    """Nothing has happened for a moment."""


Outcome = Finished | Interrupted | Failed
Event = Outcome | NodeLost | NodeJoined | Tick
