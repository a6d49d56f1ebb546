"""The coordinator's settings for one run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.plan import SyncPeriods
from cumulon.runtime.durable.store import DurableStore, StoreSpec
from cumulon.tiles.formats.writing import Sink


@dataclass(frozen=True)
class Timing:
    join_seconds: float = 30.0
    """How long a run with no node left waits for one."""
    straggler_seconds: float = 2.0
    """A straggler takes at least so much longer than its job's median task."""
    checkpoint_seconds: float = 600.0
    """The least time between two checkpoints."""
    checkpoint_share: float = 0.1
    """The most of a run's time that checkpoints may take. No task starts during one."""


@dataclass(frozen=True)
class CoordinatorConfig:
    syncs: SyncPeriods = field(default_factory=dict)
    sinks: Mapping[str, Sink] | None = field(default_factory=dict)
    """Outputs go into these, or else to the driver. With None they stay on the primary nodes."""
    as_priced: bool = True
    """Whether tasks are placed as a plan's price assumes, or only for speed."""
    policy: StorePolicy = DEFAULT_POLICY
    store_spec: StoreSpec = field(default_factory=StoreSpec)
    """Of the durable store that syncs and evacuations write to."""
    shared_store: DurableStore | None = None
    """One that the nodes reach themselves. The coordinator only passes it on in its commands."""
    recovery_bytes: float = math.inf
    """How much the nodes may keep that only a recovery would need."""
    task_bytes: float = math.inf
    """How much one task may hold."""
    verdicts: Sequence[bool] = ()
    """The journal of the run that is resumed."""
    resume_after: int | None = None
    """The last instance of which that run has left tiles."""
    timing: Timing = field(default_factory=Timing)
