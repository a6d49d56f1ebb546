"""Which inputs a run streams, as its nodes come and go."""

import math
from typing import NamedTuple

from cumulon.plans.disks import HEADROOM_RATIO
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
    def __init__(self, layout: Layout, room: Room, planned: frozenset[int] = frozenset()) -> None:
        """`planned` are the inputs that a plan streams although they might fit."""
        self._layout, self._room, self._planned = layout, room, planned
        self._streamable = streamable_inputs(layout.template)

    def streamed(self, nodes: int) -> set[int]:
        if not self._streamable:
            return set()
        room_bytes = self._room.spare_bytes(nodes) / HEADROOM_RATIO
        return self._streamable & (self._planned | streamed_inputs(self._layout, room_bytes))

    def loaded_bytes(self, nodes: int) -> int:
        matrices = self._layout.template.matrices
        return sum(matrices[m].nbytes for m in self._streamable - self.streamed(nodes))

    def stop_streaming(self, instance: int) -> None:
        """Some node cannot read it, so it is loaded, through the driver if need be."""
        self._streamable.discard(instance)

    def to_load_again(self, run: Unrolled, inventory: Inventory, nodes: int) -> tuple[int, ...]:
        """After nodes have joined: the inputs that now fit, or that crowd on the first nodes."""

        def is_crowded(matrix: int) -> bool:
            return 2 * inventory.holder_count(matrix) < min(nodes, run.grid(matrix).counts[0])

        loaded = self._streamable - self.streamed(nodes)
        return tuple(m for m in sorted(loaded) if run.history.is_needed(m) and is_crowded(m))
