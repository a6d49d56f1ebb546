"""Which inputs a run streams, as its nodes come and go."""

import math
from typing import NamedTuple

from cumulon.plans.physical.input_access import streamable_inputs, streamed_inputs
from cumulon.plans.physical.layout import Layout, Unrolled
from cumulon.runtime.recovery.inventory import Inventory


class Room(NamedTuple):
    """Memory and disk for tiles."""

    node_bytes: float = math.inf
    """Of each node that inputs are loaded to."""
    needed_bytes: float = 0
    """The most that the run holds at once, if it streams all that it can."""

    @property
    def least_nodes(self) -> int:
        return max(math.ceil(self.needed_bytes / self.node_bytes), 1)

    def spare_bytes(self, nodes: int) -> float:
        return nodes * self.node_bytes - self.needed_bytes if nodes else 0


class InputPlacement:
    def __init__(self, layout: Layout, room: Room, streams: bool) -> None:
        self._layout, self._room = layout, room
        self._streamable = streamable_inputs(layout.template) if streams else set()

    def streamed(self, nodes: int) -> set[int]:
        if not self._streamable:
            return set()
        return self._streamable & streamed_inputs(self._layout, self._room.spare_bytes(nodes) / 2)

    def stop_streaming(self, instance: int) -> None:
        """Some node cannot read it, so it is loaded, through the driver if need be."""
        self._streamable.discard(instance)

    def to_load_again(self, run: Unrolled, inventory: Inventory, nodes: int) -> tuple[int, ...]:
        """After nodes have joined: the inputs that now fit, or that crowd on the first nodes."""

        def is_crowded(matrix: int) -> bool:
            return 2 * inventory.holder_count(matrix) < min(nodes, run.grid(matrix).counts[0])

        loaded = self._streamable - self.streamed(nodes)
        return tuple(m for m in sorted(loaded) if run.history.is_needed(m) and is_crowded(m))
