"""Policies that say how many nodes a shared cluster should have. Each is a pure function.

Whatever a policy returns, a cluster keeps its first node and those that a job holds, has enough
for its largest job, and grows if a promised finish time needs that.
"""

import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cumulon.tiles.errors import BadValueError

BUSY_SHARE = 0.75


class Heartbeat(NamedTuple):
    at: float
    nodes: int
    busy: int


class Load(NamedTuple):
    heartbeats: Sequence[Heartbeat]
    """From the last `idle_seconds`, oldest first."""
    busy: int
    waiting_node_seconds: float
    drain_seconds: float


Autoscaler = Callable[[Load], int]


def by_predicted_work(load: Load) -> int:
    """Enough nodes to start all waiting work in time, and no fewer than were recently busy."""
    needed = load.busy + math.ceil(load.waiting_node_seconds / load.drain_seconds)
    return max([needed, *(heartbeat.busy for heartbeat in load.heartbeats)])


def by_utilisation(load: Load) -> int:
    """The number of nodes of which the recent load would keep three quarters busy."""
    busy = [load.busy, *(heartbeat.busy for heartbeat in load.heartbeats)]
    return math.ceil(sum(busy) / len(busy) / BUSY_SHARE)


AUTOSCALERS: dict[str, Autoscaler] = {
    "predicted-work": by_predicted_work,
    "utilisation": by_utilisation,
}


def find_autoscaler(name: str) -> Autoscaler:
    """A name in `AUTOSCALERS`, or the operator's own as `module:function`."""
    try:
        found = pkgutil.resolve_name(name) if ":" in name else AUTOSCALERS.get(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadValueError(f"cannot import the autoscaler {name}: {error}") from None
    if not callable(found):
        raise BadValueError(f"the autoscaler is {', '.join(AUTOSCALERS)} or module:function")
    return found
