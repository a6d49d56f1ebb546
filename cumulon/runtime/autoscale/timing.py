"""How often a run looks after its rented or replayed nodes, and how long it waits for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AutoscaleTiming:
    check_seconds: float = 1.0
    """The least time between two looks at the rented nodes, their limit and the bucket's size."""
    replay_check_seconds: float = 0.05
    """The least real time between two steps of a replayed history."""
    patience_hours: float = 0.5
    """With no primary node and no policy, on-demand nodes come after so long without spot nodes."""
