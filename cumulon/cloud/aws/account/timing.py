"""How often EC2 is asked about a fleet, and how long its answers are waited for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FleetTiming:
    launch_pauses_seconds: tuple[float, ...] = (2.0, 5.0, 15.0)
    """Between tries of a launch, after botocore has used up its own retries."""
    zone_retry_seconds: float = 60.0
    """How long to wait before asking a zone again for nodes that it refused."""
    straggler_seconds: float = 120.0
    """How long to wait for the rest of a batch of nodes, once most have joined."""
    console_poll_seconds: float = 1.0
    """The least time between two polls of the instances' consoles."""
    starting_poll_seconds: float = 5.0
    """Between two listings of the instances while some are awaited."""
    running_poll_seconds: float = 30.0
    """Between two listings of the instances and their prices in the background."""
    ending_poll_seconds: float = 2.0
    """Between two tries to end an instance or to delete its security group."""
