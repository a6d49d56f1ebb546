"""The limit on what all of a queue's clusters may cost together, over all its restarts."""

from cumulon.service.execution.cluster_sources import Source
from cumulon.service.scheduling.config import Config
from cumulon.service.storage.records import Records
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

ENDING_SECONDS = 90.0
"""Kept in hand for each node: the age of its last note, the time to end it, and a least bill."""


class OverBudget(CumulonError, RuntimeError):
    """Only the operator can help."""


class Budget:
    def __init__(self, records: Records, source: Source, config: Config) -> None:
        self._records, self._source, self._config = records, source, config
        self.is_spent = False
        """Once clusters were ended for the limit, none is started with what was kept in hand."""

    @property
    def dollars_left(self) -> float:
        return self._source.max_total_cost - self._records.total_cost()

    def can_keep(self, nodes: int) -> bool:
        """Until the next heartbeat."""
        return self._pays_for(nodes, self._config.heartbeat_seconds)

    def can_grow_to(self, nodes: int) -> bool:
        """Until the new ones have booted."""
        return self._pays_for(nodes, self._config.heartbeat_seconds + self._config.boot_seconds)

    def refusal(self) -> OverBudget:
        return OverBudget(
            f"the queue has spent {format_dollars(self._records.total_cost())}, and its limit of "
            f"{format_dollars(self._source.max_total_cost)} allows no more nodes. Its operator can "
            "start it again with a higher --max-total-cost"
        )

    def _pays_for(self, nodes: int, seconds: float) -> bool:
        hours = (seconds + ENDING_SECONDS) / SECONDS_PER_HOUR
        return not self.is_spent and nodes * self._source.node_price * hours <= self.dollars_left
