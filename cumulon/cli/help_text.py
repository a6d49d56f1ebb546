"""Help whose lines end only between words. Click would also break a flag at its hyphens."""

from collections.abc import Iterable
from typing import Any

import click

_UNBROKEN = "\N{NON-BREAKING HYPHEN}"


class _Formatter(click.HelpFormatter):
    def write_text(self, text: str) -> None:
        super().write_text(text.replace("-", _UNBROKEN))

    def write_dl(self, rows: Iterable[tuple[str, str]], *layout: Any, **named: Any) -> None:
        rows = [(term, text.replace("-", _UNBROKEN)) for term, text in rows]
        super().write_dl(rows, *layout, **named)

    def getvalue(self) -> str:
        return super().getvalue().replace(_UNBROKEN, "-")


class _Context(click.Context):
    formatter_class = _Formatter


def keep_words_whole(command: click.Command) -> None:
    """In its help, and in that of all its subcommands."""
    command.context_class = _Context
    for subcommand in getattr(command, "commands", {}).values():
        keep_words_whole(subcommand)
