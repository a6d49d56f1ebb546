"""What a run leaves behind if it is stopped, for a caller that wants to say so in its own words."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cumulon.tiles.units import format_bytes

if TYPE_CHECKING:
    from cumulon.reports.runs.record import RunRecord


@dataclass
class KeptWork:
    share_done: float | None = None
    """None until the run has begun."""
    outputs: dict[str, str] | None = None
    """The saved files, once the run is done."""
    workdir: str | None = None
    """If it holds an unfinished run."""
    tile_bytes: int | None = None
    """In there. None if that is not known."""
    had_workdir: bool = False
    is_emergency: bool = False
    """Whether the run made up the work directory's name, so that a command must give it."""
    is_told_by_caller: bool = False
    describe: "Callable[[], tuple[RunRecord, dict[str, Any]]] | None" = None
    """The record and statistics of the run so far. It is for after the nodes have ended."""
    bill: dict[str, Any] | None = None
    """Of rented nodes, once they were told to end."""
    fate_of_nodes: str | None = None
    has_living_nodes: bool = False

    def advice(self, arguments: Sequence[str], out: str | None) -> tuple[str, str | None]:
        """What an unfinished run kept, and the command that goes on. `arguments` are as typed."""
        if self.workdir:
            flags = ["--workdir", self.workdir] if self.is_emergency else []
            command = _command(
                arguments, flags if "--resume" in arguments else [*flags, "--resume"]
            )
            if self.tile_bytes == 0:
                text = (
                    f"No finished work had been saved yet in {self.workdir}. Start it again with:"
                )
                return f"{text} Start it again with:", command
            size = f", {format_bytes(self.tile_bytes)}," if self.tile_bytes else ""
            return f"Its saved work{size} is kept in {self.workdir}. Go on with:", command
        if self.share_done is None:
            return "Nothing was kept.", None
        if self.had_workdir:
            return "Nothing was kept, because it had not yet saved any finished work.", None
        from cumulon.runtime.durable.workdir import workdir_beside

        return (
            "Nothing was kept, because it had no work directory. With one, a stopped run can be "
            "resumed:",
            _command(arguments, ["--workdir", str(workdir_beside(out)) if out else "cumulon-work"]),
        )


_KEPT: ContextVar[KeptWork] = ContextVar("kept")


@contextmanager
def tracking_kept_work() -> Iterator[KeptWork]:
    """The runs inside keep it up to date, and add no advice of their own to an interrupt."""
    token = _KEPT.set(kept := KeptWork(is_told_by_caller=True))
    try:
        yield kept
    finally:
        _KEPT.reset(token)


def kept_work() -> KeptWork:
    return _KEPT.get(KeptWork())


def _command(arguments: Sequence[str], flags: Sequence[str]) -> str:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return shlex.join(["cumulon", *arguments[:end], *flags, *arguments[end:]])
