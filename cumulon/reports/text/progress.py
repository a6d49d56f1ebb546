"""A progress bar on standard error: only on a terminal, and only once the work proves long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 0.5
_LISTENER: ContextVar[Callable[[float], None]] = ContextVar("listener", default=lambda done: None)


@contextmanager
def progress_to(listener: Callable[[float], None]) -> Iterator[None]:
    """Calls `listener` with the share done, in place of a bar, if there is no terminal."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield _LISTENER.get()
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1)
    started = time.monotonic()

    def show(done: float) -> None:
        bar.update(task, completed=done)
        if time.monotonic() - started > QUIET_SECONDS:
            bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
