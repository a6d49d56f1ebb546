"""What passes between the coordinator and the nodes: commands one way, events the other.

An *instance* is one value of a program's matrix, by number: a loop makes a new one each iteration.
The *primary store* is the tiles on all primary nodes, and the *transient store* is the rest. The
*object store* is the packs in the work directory.
"""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.batch_extent import BatchExtent
from cumulon.plans.physical.layout import Block
from cumulon.plans.physical.lineage import Box
from cumulon.plans.physical.run_history import Cursor
from cumulon.plans.resources import Role
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.durable.pack import Pack
from cumulon.runtime.routes import Routes, TileRead
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.entries.parts import Part
from cumulon.tiles.formats.entries.repeats import RepeatRule
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Cuts, Grid, Index, Overlap, Region, Tile, Tiling
from cumulon.tiles.io.traffic import Traffic
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.pickled_once import PickledOnce
from cumulon.tiles.sources import Source
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import Held, TileKey


class ClusterNode(NamedTuple):
    address: str
    role: Role
    slots: int
    pid: int
    processor: str = ""
    arithmetic: str = ""
    """All that decides the last bits of its results, but for the packages' versions."""


class NodeInfo(NamedTuple):
    node: ClusterNode
    name: str
    host: str
    memory_bytes: float
    """What its process leaves for tasks and tiles."""
    disk_bytes: float
    system_bytes: float = 0
    """Of that memory, what its tiles leave to others."""


class LoadReading(NamedTuple):
    """A measurement of a node that is overloaded or silent, or has just ceased to be."""

    node: str
    at_seconds: float
    level: float
    """The share of its slots that it has lost."""
    cause: str | None
    is_of_silence: bool


class Rereplicate(NamedTuple):
    """Tiles of a persisted matrix that have one copy left, and the node that gets a second."""

    tiles: frozenset[Index]
    mirror: str


@dataclass(frozen=True)
class Load:
    keys: list[TileKey]
    grid: Grid
    source: Source | None
    """None if the tiles come along with the command."""
    read_ahead_bytes: float = 0


@dataclass(frozen=True)
class Parse:
    """Parse some parts of a sparse file, and keep their entries as a piece for each group of tiles
    and each batch."""

    parts: Sequence[Part]
    source: EntrySource | None
    """It is not sent. The driver needs it for a node that cannot read the file."""
    grid: Grid
    groups: Cuts
    wanted_groups: frozenset[int]
    batch_entries: int
    first_key: TileKey
    """A piece's key has its batch as the row, and its group as the column."""
    labels: list[TileKey]
    keeper: str
    """The node that holds the labels."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}


class ParseReport(NamedTuple):
    pieces: list[TileKey]
    """Of all groups, wanted or not."""
    tiles: Tile
    """The numbers of those that got entries."""
    entries: Tile
    listed: list[int]
    """The entries that each part lists."""


@dataclass(frozen=True, kw_only=True)
class Assemble(Load):
    """Make tiles of one group from its pieces."""

    pieces: list[tuple[TileKey, str]]
    """Each with its holder, in the order of the file."""
    dtype: np.dtype[Any]
    rule: RepeatRule
    most_entries: int
    """That the task may hold."""
    cores: int


class PersistedInput(NamedTuple):
    instance: int
    grid: Grid
    source: Source
    tiles: Sequence[Index] = ()
    """Those that the node must hold for the run. It may have spare copies of others."""
    rereplicate: Rereplicate | None = None


@dataclass(frozen=True)
class LoadPersisted:
    """Take up persisted inputs, and say which spare copies of their tiles the node has."""

    inputs: list[PersistedInput]


@dataclass(frozen=True)
class KeepSpare:
    """Turn a transient node's tiles of a matrix that is being persisted into spare copies."""

    instance: int
    grid: Grid


@dataclass(frozen=True)
class Restore:
    """Bring some tiles of a pack back from the object store."""

    pack: Pack
    store: ObjectStore


class StreamedInput(NamedTuple):
    """An input that a task reads from its file."""

    source: Source
    grid: Grid
    read_ahead_bytes: float


class JobBlock(NamedTuple):
    """The part of a job that one task computes."""

    job: Job
    parts: int
    block: Block
    output: int
    """The instance that it writes."""
    layer: int
    reads: Mapping[int, Routes]
    """For each matrix that the job reads from nodes."""
    memory_bytes: float = math.inf
    """The most that the task may hold. Dense jobs are known to fit, and have no limit."""
    streams: Mapping[int, StreamedInput] = {}
    spent: frozenset[int] = frozenset()
    """The inputs that this job is the last to read, and reads once."""
    overhead_share: float = 1
    """Of a profile's time for a task, what a paced node spends on this one."""
    cores: int = 1
    """How many it may use. More than one only for a job that must run on one node."""
    recent: MutableMapping[Index, AnyTile] | None = None
    """The tiles that a window's task read last, which a node keeps during a batch."""


@dataclass(frozen=True)
class Compute:
    tiling: Tiling
    piece: JobBlock


class BatchOutput(NamedTuple):
    """The result of one of a batch's jobs. Nodes are known by their place in `BatchPlan.nodes`."""

    layers: range
    merge: Merge
    writers: NDArray[np.int32]
    """By (part, row, column)."""
    readers: NDArray[np.int32]
    """A row (node, top, bottom, left, right) for each rectangle of tiles that some node reads."""
    is_small: bool
    """All of it fits in one small message."""
    is_replicated: bool
    """Every node computes it for itself. Only the first one's counts."""


@dataclass(frozen=True, eq=False)
class BatchPlan(PickledOnce):
    """What all the nodes of a batch know."""

    number: int
    """It grows from each of a run's batches to the next."""
    nodes: Sequence[str]
    primaries: int
    """So many of the nodes, from the first, form the primary store."""
    tiling: Tiling
    cursor: Cursor
    extent: BatchExtent
    outputs: Mapping[int, BatchOutput]
    """By the template's matrix."""


class BatchRead(NamedTuple):
    """What a task reads of one of the template's matrices, whichever instance that names."""

    boxes: Sequence[Box]
    earlier: Mapping[int, Routes]
    """For each instance from before the batch."""
    is_invariant: bool
    """Whether a loop reads the same instance again and again."""


class BatchTask(NamedTuple):
    piece: JobBlock
    """Its job, output and reads are filled in each time that it runs."""
    reads: Mapping[int, BatchRead]


@dataclass(frozen=True)
class Batch:
    """One node's part in a run of short jobs, loops included. It takes no slot."""

    plan: BatchPlan
    tasks: Mapping[int, Sequence[BatchTask]]
    """By the number of their job."""
    verdicts: Mapping[int, BatchRead]
    """By the matrix that holds a loop's stop condition."""
    slots: int


@dataclass(frozen=True)
class Halt:
    """Give up this batch and all before it. It takes no slot, and its answer is ignored."""

    batch: int


@dataclass(frozen=True)
class Sync:
    """Make tiles of one instance durable, for a sync, a checkpoint or a rescue."""

    reads: dict[TileKey, TileRead]
    is_urgent: bool = False
    """It takes no slot."""
    store: ObjectStore | None = None
    """Without one, they go to this primary node and its mirror."""


@dataclass(frozen=True)
class DeletePacks:
    """The driver does this itself, in the background. It has no answer."""

    store: ObjectStore
    names: list[str]


@dataclass(frozen=True)
class ReadCondition:
    """Read a loop's verdict: whether it has converged."""

    read: TileRead


@dataclass(frozen=True)
class Write:
    """Write one region of an output file."""

    sink: Sink | None
    """None if the node cannot reach the file, and hands the region to the driver instead."""
    number: int
    region: Region
    dtype: np.dtype[Any]
    pieces: list[tuple[Overlap, TileRead]]


@dataclass(frozen=True)
class Collect:
    """Deliver finished output tiles to the driver. The session does this; it takes no slot."""

    keys: list[TileKey]


@dataclass(frozen=True)
class ListTiles:
    """List the tiles held. It takes no slot."""

    verify: bool = False
    """First read those on disk: where one was damaged, others may be."""
    last_batch: int = 0
    instance_count: int | None = None
    """First halt that batch, and free the instances from this on, which a halted one has left."""


@dataclass(frozen=True)
class FreeTiles:
    """With no keys, it only carries `Command.drop` to a node that has long had no command."""

    keys: Sequence[TileKey] = ()


@dataclass(frozen=True)
class RemoveNode:
    """This run no longer wants the node, which is removed once no run does. It has no answer."""


Work = (
    Load
    | Parse
    | LoadPersisted
    | KeepSpare
    | Restore
    | Compute
    | Batch
    | Halt
    | Sync
    | ReadCondition
    | Write
    | Collect
    | ListTiles
    | FreeTiles
    | RemoveNode
    | DeletePacks
)


class ReplicationTargets(NamedTuple):
    """Where a node puts its tiles, other than in its own store."""

    mirror: str | None = None
    """Another primary node, which gets a second copy."""
    redirect_to: str | None = None
    """The primary node that gets a transient node's results, if the policy says so."""


class Command(NamedTuple):
    node: str
    attempt: int
    work: Work
    drop: tuple[int, ...] = ()
    """Instances to free first."""
    targets: ReplicationTargets = ReplicationTargets()
    working_bytes: float = 0
    """What the node's tiles must leave to the run's tasks and transfers."""
    is_sparse: bool = False
    """Whether the run has sparse tiles."""


def remove_node_command(node: str) -> Command:
    return Command(node, -1, RemoveNode())


class BatchReport(NamedTuple):
    verdicts: list[bool]
    job_seconds: dict[int, float]
    """By job: the time that the node spent on its tasks."""
    tiles: int = 0
    flops: float = 0
    """Those that it computed."""


@dataclass(frozen=True)
class Finished:
    attempt: int
    crossed_bytes: int = 0
    """What the node has fetched from the other store since its last outcome."""
    held: Held = field(default_factory=dict)
    spares: Held = field(default_factory=dict)
    """After a `LoadPersisted`."""
    parsed: ParseReport | None = None
    repeats: Sequence[int] = ()
    """After an `Assemble`: how many entries of each tile repeated another."""
    verdict: bool | None = None
    sent_bytes: int = 0
    """The results that a transient node has sent to the primary store."""
    block: Tile | None = None
    """The region, after a `Write` without a sink."""
    pack: Pack | None = None
    """What a `Sync` has put in the object store."""
    traffic: Traffic = field(default_factory=Traffic)
    """The node's traffic with files and buckets since its last outcome."""
    relayed_bytes: int = 0
    """The tiles that the driver has passed to the node, or from it to a file."""
    busy_seconds: float = 0
    waited_seconds: float = 0
    """After a `Compute`: the node's time for the arithmetic, and its waits for tiles."""
    downloaded_bytes: int = 0
    """The part of those that came to the driver from the node, or from S3."""
    batch: BatchReport | None = None


@dataclass(frozen=True)
class Delivered:
    """Rows of an output tile. These go to the driver and never reach the coordinator."""

    key: TileKey
    first_row: int
    rows: AnyTile


@dataclass(frozen=True)
class Interrupted:
    """The task could not get a tile, or its node could not be reached. A retry may work."""

    attempt: int
    cause: str
    crossed_bytes: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    lost_pack: Pack | None = None
    """It is gone from the object store, or damaged."""
    unreadable_input: int | None = None
    """The node cannot read the file of this streamed input."""
    batch: BatchReport | None = None
    """As far as it got."""


@dataclass(frozen=True)
class Failed:
    """The task itself raised an error."""

    attempt: int
    error: CumulonError
    is_outage: bool = False
    """A store is down, so a later try may work."""


@dataclass(frozen=True)
class NodeLost:
    node: str


@dataclass(frozen=True)
class NodeJoined:
    node: ClusterNode


@dataclass(frozen=True)
class NodeNoticed:
    """The node has had a preemption notice."""

    node: str
    seconds: float
    """Until it is reclaimed."""


@dataclass(frozen=True)
class NodeStalled:
    """Comes again and again while the node is silent or slow."""

    node: str
    break_even_seconds: float
    """Waiting for it is expected to pay if losing it would cost more than this."""


@dataclass(frozen=True)
class Tick:
    """Nothing has happened for a moment."""


Outcome = Finished | Interrupted | Failed
Event = Outcome | NodeLost | NodeJoined | NodeNoticed | NodeStalled | Tick
