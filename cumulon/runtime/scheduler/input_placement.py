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
    def __init__(self, layout: Layout, room: Room, planned: frozenset[int] | None = None) -> None:
        """`planned` are the inputs that a plan streams. It loads the others, if they fit."""
        self._layout, self._room, self._planned = layout, room, planned
        self._streamable = streamable_inputs(layout.template)

    def streamed(self, nodes: int) -> set[int]:
        if not self._streamable:
            return set()
        planned, spare_bytes = self._planned, self._room.spare_bytes(nodes)
        if planned is not None and self._bytes_of(self._streamable - planned) <= spare_bytes:
            return self._streamable & planned
        unplanned = streamed_inputs(self._layout, spare_bytes / HEADROOM_RATIO)
        return self._streamable & unplanned.union(planned or ())

    def loaded_bytes(self, nodes: int) -> int:
        return self._bytes_of(self._streamable - self.streamed(nodes))

    def stop_streaming(self, instance: int) -> None:
        """Some node cannot read it, so it is loaded, through the driver if need be."""
        self._streamable.discard(instance)

    def to_load_again(self, run: Unrolled, inventory: Inventory, nodes: int) -> tuple[int, ...]:
        """After nodes have joined: the inputs that now fit, or that crowd on the first nodes."""

        def is_crowded(matrix: int) -> bool:
            return 2 * inventory.holder_count(matrix) < min(nodes, run.grid(matrix).counts[0])

        loaded = self._streamable - self.streamed(nodes)
        return tuple(m for m in sorted(loaded) if run.history.is_needed(m) and is_crowded(m))

    def _bytes_of(self, inputs: set[int]) -> int:
        return sum(self._layout.template.matrices[matrix].nbytes for matrix in inputs)
