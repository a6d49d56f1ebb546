"""How long a run's tasks took on their nodes, added up by job."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import Role


class Setting(NamedTuple):
    """All that the time model needs to know of a task, but for its job."""

    layout: Layout
    nodes: int
    streamed: frozenset[int]
    role: Role
    machine: str = ""
    """The name of the node's type. By default, the one that the plan has for its role."""


@dataclass
class TaskTotals:
    tasks: int = 0
    job_share: float = 0
    """Of one run of their job."""
    busy_seconds: float = 0
    waited_seconds: float = 0
    """For tiles: from a file, a peer or the disk."""


class TaskTimes:
    def __init__(self) -> None:
        self.totals: defaultdict[tuple[Setting, int], TaskTotals] = defaultdict(TaskTotals)
        """By setting and job number."""
        self.seconds = 0.0

    def add(
        self, setting: Setting, job: int, share: float, busy: float, waited: float, tasks: int = 1
    ) -> None:
        totals = self.totals[setting, job]
        totals.tasks += tasks
        totals.job_share += share
        totals.busy_seconds += busy
        totals.waited_seconds += waited
        self.seconds += busy + waited
