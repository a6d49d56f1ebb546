"""The types of a run's nodes, and how fast each is beside the others."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cumulon.plans.resources import Machine
from cumulon.runtime.protocol import ClusterNode

UNEVEN_RATIO = 1.15
"""Slots whose speeds are closer than this count as equal."""
PRIOR_SECONDS = 0.1
"""A profile's speed weighs as much as timing tasks for so long."""
FORGOTTEN_SHARE = 0.1
"""Of earlier timings, at each long job. So a type that seemed too slow to use is tried again."""


@dataclass(eq=False)
class NodeType:
    machine: str
    """The name of its profile. Empty if the cluster knows none."""
    example: ClusterNode
    prior_speed: float
    speed: float
    """Of one slot. Only its ratio to that of another type means anything."""
    flops: float = 0
    work: float = 0
    seconds: float = 0
    """The work that it did in that time, in earlier jobs that it shared with other types."""

    def speed_with(self, work: float, seconds: float) -> float:
        prior_work = self.prior_speed * PRIOR_SECONDS
        return (prior_work + self.work + work) / (PRIOR_SECONDS + self.seconds + seconds)


class NodeTypes:
    """Types are compared only within a job, since a flop takes longer in some jobs than in others.
    Nodes of one type are never told apart, so a cluster of one type runs as its plan was priced."""

    def __init__(
        self, planned: Machine, machine_of: Callable[[ClusterNode], Machine | None]
    ) -> None:
        self._planned, self._machine_of = planned, machine_of
        self._types: dict[tuple[object, ...], NodeType] = {}
        self._by_address: dict[str, NodeType] = {}
        self._living = Counter[NodeType]()
        self._timings: dict[NodeType, tuple[float, float]] = {}
        """The flops and the seconds of the present job."""
        self._longest_seconds = 0.0
        self._slowdowns: dict[int, float] = {}

    def __getitem__(self, address: str) -> NodeType:
        return self._by_address[address]

    @property
    def are_uneven(self) -> bool:
        """Whether tasks of equal size, one for each planned slot, would leave slots waiting."""
        if any(each.example.slots != self._planned.slots for each in self._living):
            return True
        return len(self._living) > 1 and self.speed_ratio > UNEVEN_RATIO

    @property
    def are_alike(self) -> bool:
        """Whether all are of one type, or have been timed together and found even."""
        is_known = len(self._living) == 1 or all(each.seconds for each in self._living)
        return is_known and not self.are_uneven

    @property
    def speed_ratio(self) -> float:
        speeds = [each.speed for each in self._living]
        return max(speeds) / min(speeds)

    @property
    def arithmetics(self) -> list[str]:
        """Of the nodes that have computed, each once."""
        return sorted({each.example.arithmetic for each in self._types.values() if each.flops})

    def add_node(self, node: ClusterNode) -> None:
        if node.address in self._by_address:
            return
        known = self._machine_of(node)
        profile, key = known or self._planned, (known, node.processor, node.arithmetic, node.slots)
        speed = profile.flops_per_second / profile.slots
        new = NodeType(known.name if known else "", node, speed, speed)
        self._by_address[node.address] = kind = self._types.setdefault(key, new)
        self._living[kind] += 1

    def remove_node(self, address: str) -> None:
        self._living -= Counter([self._by_address.pop(address)])

    def slowdown(self, job: int) -> float | None:
        """A task takes so many times its flops over its slot's speed. None before the first."""
        return self._slowdowns.get(job)

    def count_task(self, address: str, job: int, flops: float, seconds: float) -> None:
        """A `job` of 0 stands for a task that tells nothing of speeds."""
        (kind := self[address]).flops += flops
        if not (job and flops and seconds > 0):
            return
        flops_before, seconds_before = self._timings.get(kind, (0, 0))
        self._timings[kind] = flops_before + flops, seconds_before + seconds
        self._slowdowns[job] = self._work_per_flop()
        for each, timing in self._compared().items():
            each.speed = each.speed_with(*timing)

    def end_job(self) -> None:
        if not self._timings:
            return
        job_seconds = sum(seconds for _, seconds in self._timings.values())
        self._longest_seconds = max(self._longest_seconds, job_seconds)
        kept = 1 - FORGOTTEN_SHARE * job_seconds / self._longest_seconds
        compared, self._timings = self._compared(), {}
        for each in self._living if len(self._living) > 1 else ():
            work, seconds = compared.get(each, (0, 0))
            each.work, each.seconds = kept * each.work + work, kept * each.seconds + seconds
            each.speed = each.speed_with(0, 0)

    def stats(self) -> list[dict[str, Any]]:
        return [
            {
                "name": each.machine or each.example.processor or self._planned.name,
                "slots": each.example.slots,
                "flops": each.flops,
                "arithmetic": each.example.arithmetic,
            }
            for each in self._types.values()
        ]

    def _work_per_flop(self) -> float:
        """In the present job, at the speeds that earlier jobs have shown."""
        work = sum(each.speed_with(0, 0) * seconds for each, (_, seconds) in self._timings.items())
        return work / sum(flops for flops, _ in self._timings.values())

    def _compared(self) -> dict[NodeType, tuple[float, float]]:
        """Each type's work and seconds in the present job, if several have taken part."""
        if len(self._timings) < 2:
            return {}
        scale = self._work_per_flop()
        return {each: (scale * flops, seconds) for each, (flops, seconds) in self._timings.items()}
