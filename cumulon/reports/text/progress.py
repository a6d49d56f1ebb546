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
DETAILS_REFRESH_SECONDS, DETAILS_SHARE = 0.5, 0.02
"""The details are renewed so often, unless that would take more than this share of the time."""
_LISTENER: ContextVar[OnProgress | None] = ContextVar("listener", default=None)


@contextmanager
def progress_to(listener: OnProgress) -> Iterator[None]:
    """Calls `listener` with the share done, in place of a bar, if there is no terminal."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def progress_bar(
    label: str, details: Callable[[], str] | None = None
) -> AbstractContextManager[OnProgress]:
    """Yield a function that takes the share done. `details` gives a line to show under the bar."""
    if _is_in_notebook() and not _LISTENER.get():
        return _notebook_bar(label, _throttled(details or str))
    if sys.stderr and sys.stderr.isatty():
        return _terminal_bar(label, details and _throttled(details))
    return nullcontext(_LISTENER.get() or (lambda done: None))


def _throttled(details: Callable[[], str]) -> Callable[[], str]:
    text, due = "", 0.0

    def latest() -> str:
        nonlocal text, due
        if (now := time.monotonic()) >= due:
            began, text = time.thread_time(), details()
            due = now + max(DETAILS_REFRESH_SECONDS, (time.thread_time() - began) / DETAILS_SHARE)
        return text

    return latest


def _is_in_notebook() -> bool:
    """IPython on a terminal has no kernel."""
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None) is not None


@contextmanager
def _notebook_bar(label: str, details: Callable[[], str]) -> Iterator[OnProgress]:
    """One output that is updated in place, which needs no widgets."""
    page: Any = sys.modules["IPython"].display.DisplayHandle()
    due, is_shown = time.monotonic() + QUIET_SECONDS, False

    def show(done: float) -> None:
        nonlocal due, is_shown
        if (now := time.monotonic()) < due:
            return
        text = f"{done:.0%} {details()}".strip()
        bar = f'{escape(label)} <progress value="{done:.3f}"></progress> {escape(text)}'
        forms = {"text/html": bar, "text/plain": f"{label} {text}"}
        (page.update if is_shown else page.display)(forms, raw=True)
        due, is_shown = now + NOTEBOOK_REFRESH_SECONDS, True

    try:
        yield show
    finally:
        if is_shown:
            page.update({"text/html": "", "text/plain": ""}, raw=True)


@contextmanager
def _terminal_bar(label: str, details: Callable[[], str] | None) -> Iterator[OnProgress]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import Progress
    from rich.text import Text

    console = Console(stderr=True)
    # Rich's own guess of the time left, in the last column, would contradict the details.
    columns = Progress.get_default_columns()[: -1 if details else None]
    bar = Progress(*columns, console=console)
    live = Live(console=console, transient=True, redirect_stdout=False)
    task, started, shown = bar.add_task(label, total=1), time.monotonic(), None

    def show(done: float) -> None:
        nonlocal shown
        bar.update(task, completed=done)
        if time.monotonic() - started < QUIET_SECONDS:
            return
        if (text := details() if details else "") != shown:
            shown = text
            live.update(Group(bar, Text(text)) if text else bar)
            live.start(refresh=True)

    try:
        yield show
    finally:
        live.stop()
