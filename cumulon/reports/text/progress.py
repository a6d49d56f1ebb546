"""A progress bar on a terminal or in a notebook, once the work proves long. It goes at the end."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from html import escape
from typing import Any

OnProgress = Callable[[float], None]

QUIET_SECONDS = 0.5
NOTEBOOK_REFRESH_SECONDS = 0.25
_LISTENER: ContextVar[OnProgress | None] = ContextVar("listener", default=None)


@contextmanager
def progress_to(listener: OnProgress) -> Iterator[None]:
    """Calls `listener` with the share done, in place of a bar, if there is no terminal."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def progress_bar(label: str) -> AbstractContextManager[OnProgress]:
    """Yield a function that takes the share done."""
    if _is_in_notebook() and not _LISTENER.get():
        return _notebook_bar(label)
    if sys.stderr and sys.stderr.isatty():
        return _terminal_bar(label)
    return nullcontext(_LISTENER.get() or (lambda done: None))


def _is_in_notebook() -> bool:
    """IPython on a terminal has no kernel."""
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None) is not None


@contextmanager
def _notebook_bar(label: str) -> Iterator[OnProgress]:
    """One output that is updated in place, which needs no widgets."""
    page: Any = sys.modules["IPython"].display.DisplayHandle()
    due, is_shown = time.monotonic() + QUIET_SECONDS, False

    def show(done: float) -> None:
        nonlocal due, is_shown
        if (now := time.monotonic()) < due:
            return
        bar = f'{escape(label)} <progress value="{done:.3f}"></progress> {done:.0%}'
        forms = {"text/html": bar, "text/plain": f"{label} {done:.0%}"}
        (page.update if is_shown else page.display)(forms, raw=True)
        due, is_shown = now + NOTEBOOK_REFRESH_SECONDS, True

    try:
        yield show
    finally:
        if is_shown:
            page.update({"text/html": "", "text/plain": ""}, raw=True)


@contextmanager
def _terminal_bar(label: str) -> Iterator[OnProgress]:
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
