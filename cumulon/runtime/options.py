"""The options of a run. `cm.run` documents each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cumulon.plans.plan import Plan
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.autoscale.timing import AutoscaleTiming
from cumulon.runtime.scheduler.config import Timing
from cumulon.tiles.formats.writing.draft import Draft
from cumulon.tiles.io.files import PathLike


class CommitObserver(Protocol):
    def before_commit(self, drafts: Mapping[str, Draft]) -> None:
        """Gets the finished outputs by file name. If it raises, none is saved."""

    def after_commit(self) -> None:
        """Called while no other run can replace the outputs."""


@dataclass(frozen=True)
class SaveOptions:
    """What a run saves, and where."""

    out: PathLike | None = None
    format: str | None = None
    overwrite: bool = False
    workdir: PathLike | None = None
    resume: bool = False
    observer: CommitObserver | None = None


@dataclass(frozen=True)
class RunOptions:
    plan: Plan | None = None
    tile: int | None = None
    io_policy: str | None = None
    storage_primaries: bool | None = None
    hit_at: float | None = None
    replay: Replay | None = None
    save: SaveOptions = field(default_factory=SaveOptions)
    timing: Timing = field(default_factory=Timing)
    autoscale_timing: AutoscaleTiming = field(default_factory=AutoscaleTiming)
    store: str | None = None

    @property
    def is_drill(self) -> bool:
        """Whether nodes are killed on purpose."""
        return self.hit_at is not None or bool(self.replay)
