"""What a run leaves behind if it is stopped, for a caller that wants to say so in its own words."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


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
    is_told_by_caller: bool = False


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
