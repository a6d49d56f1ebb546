"""Decides when a matrix can be dropped, at a constant cost for each job."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from cumulon.plans.physical.run_history import RunHistory
from cumulon.runtime.recovery.inventory import Inventory


class Shortcut(NamedTuple):
    """Stands for the lineage of a batch's results, since what lay between has been freed."""

    first_instance: int
    jobs: int
    operands: tuple[int, ...]


class Retention:
    """Keeps what later jobs read, and its lineage back to durable matrices.

    An instance is at risk while some of it is not durable.
    """

    def __init__(
        self, history: RunHistory, inventory: Inventory, shortcuts: Mapping[int, Shortcut]
    ) -> None:
        """`shortcuts` is the run's own mapping from instances, which grows."""
        self._history, self._inventory, self._shortcuts = history, inventory, shortcuts
        self._at_risk: set[int] = set()
        self._readers_at_risk: Counter[int] = Counter()
        self._is_new = True

    def kept_for_recovery(self) -> list[int]:
        """The results that are kept only because a recovery might pass through them."""
        return [instance for instance in self._at_risk if not self._history.is_needed(instance)]

    def jobs_at_risk(self, on_their_way: Container[int]) -> int:
        """How many a recovery might have to repeat, on its way to those that are still read. The
        last batch does not count if its results are `on_their_way` to the durable store."""
        at_risk = (m for m in self._at_risk if m not in on_their_way)
        batches = {self._shortcuts[m] for m in at_risk if m in self._shortcuts}
        others = (m for m in self.kept_for_recovery() if m not in self._shortcuts)
        return sum(batch.jobs for batch in batches) + sum(1 for _ in others)

    def needed_at_risk(self) -> tuple[int, ...]:
        return tuple(sorted(filter(self._history.is_needed, self._at_risk)))

    def drop_unneeded(self, touched: Iterable[int]) -> list[int]:
        """Call after a stage, with the instances that it made, read or copied."""
        inventory = self._inventory
        if self._is_new:
            touched, self._is_new = inventory.matrices, False
        candidates = self._history.take_released()
        for instance in filter(inventory.knows, touched):
            candidates += [instance, *self._mark(instance, not inventory.is_durable(instance))]
        dropped = []
        while candidates:
            instance = candidates.pop()
            needed = self._history.is_needed(instance) or self._readers_at_risk[instance]
            if inventory.knows(instance) and not needed:
                inventory.drop(instance)
                dropped.append(instance)
                candidates += self._mark(instance, False)
        return dropped

    def _mark(self, instance: int, is_at_risk: bool) -> list[int]:
        """Returns the operands whose count of readers at risk has changed."""
        if is_at_risk == (instance in self._at_risk):
            return []
        self._at_risk ^= {instance}
        shortcut, made = self._shortcuts.get(instance), self._history.instances[instance]
        operands = list(shortcut.operands if shortcut else made.operands.values())
        for operand in operands:
            self._readers_at_risk[operand] += 1 if is_at_risk else -1
        return operands
