"""Copies tiles off the nodes that have had a preemption notice.

It need not record what it has saved, since the survey after the loss finds that.
"""

from collections import Counter, deque

from cumulon.plans.physical.layout import Unrolled
from cumulon.runtime.protocol import Command, Sync, remove_node_command
from cumulon.runtime.recovery import rescue_order
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.recovery.loss_cost import held_by
from cumulon.runtime.routes import Route, TileRead
from cumulon.runtime.scheduler.dispatcher import Dispatcher
from cumulon.runtime.scheduler.tasks import Task
from cumulon.tiles.store.tile_store import TileKey

BATCHES_IN_FLIGHT = 2
"""For each receiving node."""
BATCH_SECONDS = 0.1
"""Short, so that tiles arrive in about their order."""
RANKINGS_PER_NOTICE = 10


class Evacuation:
    def __init__(self, dispatcher: Dispatcher, bytes_per_second: float) -> None:
        """`bytes_per_second` is what one node can receive."""
        self._dispatcher, self._bytes_per_second = dispatcher, bytes_per_second
        self._deadlines: dict[str, float] = {}
        self._removed: set[str] = set()
        self._batches: dict[int, tuple[str, int]] = {}
        self._ranked: deque[TileKey] = deque()
        self._is_stale = False
        self._next_ranking = 0.0

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    def notice(self, node: str, deadline: float) -> None:
        self._deadlines[node] = deadline
        self._rank_again()

    def lose(self, node: str) -> None:
        self._deadlines.pop(node, None)
        self._removed.discard(node)
        self._rank_again()

    def finished(self, attempt: int) -> int:
        """Returns how many tiles it has saved."""
        if attempt in self._batches:
            return self._batches.pop(attempt)[1]
        # A task's results may be worth more than what they were made from.
        self._is_stale = True
        return 0

    def commands(self, run: Unrolled, inventory: Inventory, now: float) -> list[Command]:
        """Copy while there is anything to save. Once no task runs, remove the nodes."""
        dispatcher, commands = self._dispatcher, []
        staying = [
            node for node in dispatcher.nodes.values() if node.address not in self._deadlines
        ]
        staying = [node for node in staying if inventory.has_node(node.address)]
        receivers = [node for node in staying if node.role == "primary"] or staying
        self._batches = {n: batch for n, batch in self._batches.items() if n in dispatcher.running}
        busy = Counter(node for node, _ in self._batches.values())
        turns = (
            n.address for at in range(BATCHES_IN_FLIGHT) for n in receivers if busy[n.address] <= at
        )
        for receiver in turns:
            if self._is_stale and (not self._ranked or now >= self._next_ranking):
                self._rank(run, inventory, len(receivers), now)
            if not self._ranked:
                break
            commands.append(self._copy(run, inventory, receiver, now))
        if not dispatcher.running:
            commands += map(remove_node_command, self._deadlines.keys() - self._removed)
            self._removed |= self._deadlines.keys()
        return commands

    def _rank_again(self) -> None:
        self._ranked.clear()
        self._is_stale = True

    def _rank(self, run: Unrolled, inventory: Inventory, receivers: int, now: float) -> None:
        seconds = max(max(self._deadlines.values()) - now, 0)
        safe = held_by(inventory, self._dispatcher.nodes.keys() - self._deadlines.keys())
        preempted = held_by(inventory, self._deadlines.keys() - self._removed)
        budget_bytes = seconds * receivers * self._bytes_per_second
        self._ranked = deque(rescue_order.best_to_save(run, safe, preempted, budget_bytes))
        self._is_stale, self._next_ranking = False, now + seconds / RANKINGS_PER_NOTICE

    def _copy(self, run: Unrolled, inventory: Inventory, receiver: str, now: float) -> Command:
        tile_bytes = rescue_order.tile_bytes_of(run, self._ranked[0].matrix)
        count = max(int(BATCH_SECONDS * self._bytes_per_second / tile_bytes), 1)
        reads: dict[TileKey, TileRead] = {}
        while self._ranked and len(reads) < count:
            key = self._ranked.popleft()
            holders = [node for node in inventory.holders(key) if node in self._dispatcher.nodes]
            # Of two holders, the first may still be waiting for the tile, and then asks the second.
            reads[key] = TileRead([(key, Route(*[None, *holders][-2:]))], "add")
            inventory.add(receiver, TileSet(key.matrix, key[1:]))
        self._is_stale |= not self._ranked
        task = Task(receiver, lambda _: Sync(reads, is_urgent=True))
        command = self._dispatcher.start(receiver, task, now)
        self._batches[command.attempt] = receiver, len(reads)
        return command
