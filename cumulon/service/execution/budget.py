"""The limit on what all of a queue's clusters may cost together, over all its restarts."""

from cumulon.service.execution.providers import ClusterProvider
from cumulon.service.scheduling.config import Config
from cumulon.service.storage.records import Records
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

ENDING_SECONDS = 90.0
"""A reserve for each node: cost not yet recorded, the time to end it, and the minimum charge."""


class OverBudgetError(CumulonError, RuntimeError):
    """The queue has reached --max-total-cost, which only its operator can raise."""


class Budget:
    def __init__(self, records: Records, provider: ClusterProvider, config: Config) -> None:
        self._records, self._provider, self._config = records, provider, config
        self.is_spent = False
        """Once clusters were ended for the limit, the reserve is not spent on new ones."""

    @property
    def dollars_left(self) -> float:
        return self._provider.max_total_cost - self._records.total_cost()

    def can_keep(self, nodes: int) -> bool:
        """Whether the money left pays for this many nodes until the next heartbeat."""
        return self._pays_for(nodes, self._config.heartbeat_seconds)

    def can_grow_to(self, nodes: int) -> bool:
        """Whether it pays for them until the new ones have booted."""
        return self._pays_for(nodes, self._config.heartbeat_seconds + self._config.boot_seconds)

    def error(self) -> OverBudgetError:
        return OverBudgetError(
            f"the queue has spent {format_dollars(self._records.total_cost())}, and its limit of "
            f"{format_dollars(self._provider.max_total_cost)} allows no more nodes. Its operator "
            "can start it again with a higher --max-total-cost"
        )

    def _pays_for(self, nodes: int, seconds: float) -> bool:
        # The server may crash at any moment, and its nodes then take a while to end themselves.
        hours = (seconds + self._provider.orphan_seconds + ENDING_SECONDS) / SECONDS_PER_HOUR
        return not self.is_spent and nodes * self._provider.node_price * hours <= self.dollars_left
