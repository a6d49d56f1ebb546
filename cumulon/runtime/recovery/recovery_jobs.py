"""The partial jobs of one recovery, in order."""

from collections import defaultdict, deque

from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.run_history import RunHistory
from cumulon.tiles.grid import Mask


class RecoveryJobs:
    """After the loss of a primary node, every iteration of a loop may have to run again.

    Their results, except the last few, are then freed as the recovery passes them. Otherwise it
    would need space for them all.
    """

    def __init__(self, history: RunHistory, deficient: dict[int, Mask]) -> None:
        self._history, self._waiting = history, deque(deficient.items())
        readers = {made: made for made in deficient}
        for made in deficient:
            readers |= dict.fromkeys(history.instances[made].operands.values(), made)
        self._read_last_by: defaultdict[int, list[int]] = defaultdict(list)
        for operand, reader in readers.items():
            self._read_last_by[reader].append(operand)
        self._current: int | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __contains__(self, instance: object) -> bool:
        """Whether its turn is still to come."""
        return any(instance == waiting for waiting, _ in self._waiting)

    def take(self) -> tuple[int, Mask, list[int]]:
        """The next instance, its missing tiles, and the instances that can now be freed."""
        last_read = [] if self._current is None else self._read_last_by.pop(self._current, [])
        self._current, wanted = self._waiting.popleft()
        is_long = len(self._waiting) > MAX_UNSYNCED_JOBS
        unneeded = [m for m in last_read if is_long and not self._history.is_needed(m)]
        return self._current, wanted, unneeded
