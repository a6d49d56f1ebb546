"""How the queue packs jobs and sizes clusters. Most defaults follow from a node's boot time."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec

from cumulon.service.scheduling.static import SCHEDULES
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike, as_path, read_toml

PRIORITIES = "low", "normal", "high"
TOP_PRIORITY = PRIORITIES[-1]

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1000)]


@dataclass(frozen=True)
class PriorityBand:
    pack_by: Literal["count", "seconds"]
    limit: _Positive
    """When a cluster is full: the number of its unfinished jobs, or their node-seconds."""
    timeout_seconds: _Seconds
    """A cluster starts when it is full, or this long after its first job arrived."""
    drain_seconds: _Positive
    """The autoscaler aims to have begun all waiting work within this."""
    max_clusters: _Count


@dataclass(frozen=True)
class Config:
    low: PriorityBand
    normal: PriorityBand
    high: PriorityBand
    max_nodes: _Count
    """The largest size of each cluster."""
    boot_seconds: _Seconds
    idle_seconds: _Seconds
    heartbeat_seconds: _Positive
    max_job_seconds: _Positive = 86_400
    schedule: str = "fisch"
    autoscaler: str = "predicted-work"

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise BadValueError(f"the schedule is {' or '.join(SCHEDULES)}, not {self.schedule!r}")

    @classmethod
    def usual(cls, boot_seconds: float, max_nodes: int, max_clusters: int) -> "Config":
        boot = boot_seconds
        return cls(
            low=PriorityBand("seconds", 120 * boot, 6 * boot, 4 * boot, max_clusters),
            normal=PriorityBand("count", 30, boot / 3, 2 * boot, max_clusters),
            high=PriorityBand("count", 1, 0, boot, 2 * max_clusters),
            max_nodes=max_nodes,
            boot_seconds=boot,
            idle_seconds=max(boot / 2, 30),
            heartbeat_seconds=max(boot / 20, 0.5),
        )

    def band(self, priority: str) -> PriorityBand:
        band: PriorityBand = getattr(self, priority)
        return replace(band, pack_by="count", limit=1) if priority == TOP_PRIORITY else band

    def overridden_by(self, path: PathLike) -> "Config":
        given = read_toml(path := as_path(path, "queue's settings"), "queue's settings")
        try:
            return msgspec.convert(_merged(msgspec.to_builtins(self), given), Config, strict=False)
        except ValueError as error:
            raise BadValueError(f"the queue's settings {path}: {error}") from None


def parse_priority(priority: str | int) -> str:
    """Takes a priority's name or its number from 0, and returns the name."""
    text = str(priority).strip().lower()
    if text.isdecimal() and len(text) < 9:
        return PRIORITIES[min(int(text), len(PRIORITIES) - 1)]
    if text not in PRIORITIES:
        raise BadValueError(f"the priority is {', '.join(PRIORITIES)} or 0 to 2, not {text[:20]!r}")
    return text


def _merged(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for written, value in given.items():
        if (key := written.lower().replace("-", "_")) not in defaults:
            raise ValueError(f"unknown key {written!r}; the keys are {', '.join(defaults)}")
        is_table = isinstance(value, dict) and isinstance(defaults[key], dict)
        is_choice = key in ("schedule", "pack_by") and isinstance(value, str)
        merged[key] = (
            _merged(defaults[key], value) if is_table else value.lower() if is_choice else value
        )
    return merged
