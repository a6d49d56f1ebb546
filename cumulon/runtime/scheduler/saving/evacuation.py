"""Copies tiles off the nodes that have had a preemption notice.

They go to the primary nodes, or to the object store if that is the durable one or no node stays.
"""

from collections import Counter, defaultdict, deque
from functools import cache

from cumulon.plans.physical.layout import Unrolled
from cumulon.runtime.protocol import Command, Sync, remove_node_command
from cumulon.runtime.recovery import rescue_order
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.recovery.loss_cost import held_by
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.dispatcher import Dispatcher
from cumulon.runtime.scheduler.saving.uploads import Uploads, tiles_per_pack
from cumulon.runtime.scheduler.tasks.task import Task
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import TileKey

BATCHES_IN_FLIGHT = 2
"""For each receiving node."""
BATCH_SECONDS = 0.1
"""Short, so that tiles arrive in about their order."""
RANKINGS_PER_NOTICE = 10


class Evacuation:
    def __init__(self, dispatcher: Dispatcher, uploads: Uploads, config: CoordinatorConfig) -> None:
        self._dispatcher, self._uploads = dispatcher, uploads
        self._bytes_per_second = config.store_bytes_per_second
        self._uses_bucket = config.policy.uses_bucket
        self._uploaded: defaultdict[int, list[TileKey]] = defaultdict(list)
        """Each tile is tried once. The inventory learns of it only when it has arrived."""
        self._deadlines: dict[str, float] = {}
        self._removed: set[str] = set()
        self._batches: dict[int, tuple[str, int]] = {}
        self._ranked: deque[TileKey] = deque()
        self._is_stale = False
        self._next_ranking = 0.0

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    def __contains__(self, attempt: int) -> bool:
        return attempt in self._batches

    def notice(self, node: str, deadline: float) -> None:
        self._deadlines[node] = deadline
        self._rank_again()

    def lose(self, node: str) -> None:
        self._deadlines.pop(node, None)
        self._removed.discard(node)
        self._uploaded.clear()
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
        if to_store := bool(self._uses_bucket or (self._uploads.store and not staying)):
            receivers = [n for n in dispatcher.nodes.values() if inventory.has_node(n.address)]
            receivers = [node for node in receivers if node.address not in self._removed]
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
            commands.append(self._copy(run, inventory, receiver, to_store, now))
        if not (dispatcher.running or self._uploads.is_running):
            commands += map(remove_node_command, self._deadlines.keys() - self._removed)
            self._removed |= self._deadlines.keys()
        return commands

    def _rank_again(self) -> None:
        self._ranked.clear()
        self._is_stale = True

    def _rank(self, run: Unrolled, inventory: Inventory, receivers: int, now: float) -> None:
        seconds = max(max(self._deadlines.values()) - now, 0)
        staying = self._dispatcher.nodes.keys() - self._deadlines.keys()

        @cache
        def safe(instance: int) -> Mask:
            tiles = inventory.available_with(instance, staying)
            for key in self._uploaded.get(instance, ()):
                tiles[key[1:]] = True
            return tiles

        preempted = held_by(inventory, self._deadlines.keys() - self._removed)
        budget_bytes = seconds * receivers * self._bytes_per_second
        self._ranked = deque(rescue_order.best_to_save(run, safe, preempted, budget_bytes))
        self._is_stale, self._next_ranking = False, now + seconds / RANKINGS_PER_NOTICE

    def _copy(
        self, run: Unrolled, inventory: Inventory, receiver: str, to_store: bool, now: float
    ) -> Command:
        instance = self._ranked[0].matrix
        batch_bytes = BATCH_SECONDS * self._bytes_per_second
        count = max(int(batch_bytes / rescue_order.tile_bytes_of(run, instance)), 1)
        count = min(tiles_per_pack(run, instance) if to_store else count, len(self._ranked))
        keys = [self._ranked.popleft() for _ in range(count)]
        living = self._dispatcher.nodes
        work = Sync({key: inventory.plan_copy(receiver, key, living) for key in keys}, True)
        if to_store:
            work = self._uploads.into_store(work)
            self._uploaded[instance] += keys
        for key in () if to_store else keys:
            inventory.add(receiver, TileSet(key.matrix, key[1:]))
        self._is_stale |= not self._ranked
        command = self._dispatcher.start(receiver, Task(receiver, lambda _: work), now)
        self._batches[command.attempt] = receiver, count
        return command
