"""All that a run is to do, but for its layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cumulon.plans.physical.store_policy import USUAL_POLICY, StorePolicy
from cumulon.plans.plan import SyncPeriods
from cumulon.runtime.durable.tile_folder import TileFolder
from cumulon.tiles.formats.writing import Sink


@dataclass(frozen=True)
class CoordinatorConfig:
    syncs: SyncPeriods = field(default_factory=dict)
    sinks: Mapping[str, Sink] | None = field(default_factory=dict)
    """Outputs go into these, or else to the driver. With None they stay on the primary store."""
    as_priced: bool = True
    """Whether tasks are placed as a plan's price assumes, or only for speed."""
    policy: StorePolicy = USUAL_POLICY
    tile_folder: TileFolder | None = None
    """Where primary nodes keep their tiles on disk."""
    spare_bytes: float = math.inf
    """What the nodes may keep only for a recovery's sake."""
    task_bytes: float = math.inf
    """What one task may hold."""
    verdicts: Sequence[bool] = ()
    resume_after: int | None = None
    """The last instance that an earlier run has left."""
    ingress_bytes_per_second: float = 1e8
    """What a primary node is expected to take in."""
