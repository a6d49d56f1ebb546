"""The options of a run. `cm.run` documents each."""

from dataclasses import dataclass, field

from cumulon.plans.plan import Plan
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.scheduler.config import Timing
from cumulon.tiles.io.files import PathLike


@dataclass(frozen=True)
class SaveOptions:
    """What a run saves, and where."""

    out: PathLike | None = None
    format: str | None = None
    overwrite: bool = False
    workdir: PathLike | None = None
    resume: bool = False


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

    @property
    def is_drill(self) -> bool:
        """Whether nodes are killed on purpose."""
        return self.hit_at is not None or bool(self.replay)
