"""The coordinator's settings for one run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.plan import SyncPeriods
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.short_jobs import BATCH_SECONDS
from cumulon.runtime.durable.object_store import Leftovers, ObjectStore
from cumulon.runtime.protocol import ClusterNode
from cumulon.runtime.scheduler.input_placement import InputPlacement, Room
from cumulon.tiles.formats.reading.file_layout import MAX_STREAM_BYTES
from cumulon.tiles.formats.writing import Sink


@dataclass(frozen=True)
class Timing:
    join_seconds: float = 30.0
    """How long a run with too few nodes left waits for more."""
    straggler_seconds: float = 2.0
    """A straggler takes at least so much longer than its job's median task."""
    batch_seconds: float = BATCH_SECONDS
    """How long nodes go on with short jobs before they report, and so what a hit can undo.
    It grows with a cluster of over 16 nodes."""
    checkpoint_seconds: float = 600.0
    """The longest time between two checkpoints, unless they are slow."""
    checkpoint_share: float = 0.1
    """The most of a run's time in which checkpoints are written, and that may be unsaved."""
    store_outage_seconds: float = 300.0
    """How long a store may be down, or refuse every pack, before the run fails."""


@dataclass(frozen=True)
class CoordinatorConfig:
    syncs: SyncPeriods = field(default_factory=dict)
    sinks: Mapping[str, Sink] | None = field(default_factory=dict)
    """Outputs go into these, or else to the driver. With None they stay on the primary nodes."""
    as_priced: bool = True
    """Whether tasks are placed as a plan's price assumes, or only for speed."""
    policy: StorePolicy = DEFAULT_POLICY
    store_bytes_per_second: float = 1e8
    """How fast one node gets tiles into the durable store."""
    object_store: ObjectStore | None = None
    """The coordinator only passes it on in its commands."""
    takes_checkpoints: bool = False
    """If it has an object store."""
    inputs: InputPlacement | None = None
    """Without it, every input is loaded."""
    streamed_output: int | None = None
    """The matrix that is written while it is computed."""
    room: Room = field(default_factory=Room)
    full_slots: int = 1
    """Of the cluster at its largest."""
    shared_cores: int = 0
    """Of the computer, if all nodes are on one."""
    recovery_bytes: float = math.inf
    """How much the nodes may keep that only a recovery would need."""
    task_bytes: float = math.inf
    """How much one task may hold."""
    read_ahead_bytes: float = MAX_STREAM_BYTES
    """How much more it may take to read its inputs."""
    working_bytes: float = 0
    """How much all tasks and transfers of one node may take."""
    is_sparse: bool = False
    earlier: Leftovers | None = None
    """What the run that is resumed has left in the object store."""
    hit_at: float | None = None
    """The share of the run at which a drill strikes. No batch goes past it."""
    machine_of: Callable[[ClusterNode], Machine | None] = field(default=lambda _: None)
    """The profile of a node's type, if that is known."""
    timing: Timing = field(default_factory=Timing)
