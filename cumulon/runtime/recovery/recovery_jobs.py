"""The partial jobs of one recovery, in order."""

from collections import defaultdict, deque

from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.run_history import RunHistory
from cumulon.tiles.grid import Mask


class RecoveryJobs:
    """A lost primary node can call for every iteration of a loop again. All but the last few are
    then let go as the recovery passes them, or it would need space for them all."""

    def __init__(self, history: RunHistory, deficient: dict[int, Mask]) -> None:
        self._history, self._waiting = history, deque(deficient.items())
        readers = {made: made for made in deficient}
        for made in deficient:
            readers |= dict.fromkeys(history.instances[made].operands.values(), made)
        self._read_last_by: defaultdict[int, list[int]] = defaultdict(list)
        for operand, reader in readers.items():
            self._read_last_by[reader].append(operand)
        self._under_way: int | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self) -> tuple[int, Mask, list[int]]:
        """The next instance, its wanted tiles, and what the repair before it has left useless."""
        spent = [] if self._under_way is None else self._read_last_by.pop(self._under_way, [])
        self._under_way, wanted = self._waiting.popleft()
        is_long = len(self._waiting) > MAX_UNSYNCED_JOBS
        return (
            self._under_way,
            wanted,
            [m for m in spent if is_long and not self._history.is_needed(m)],
        )
