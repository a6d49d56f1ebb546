"""Terminal text and tables. Every string is wrapped in `Text`, so none is read as markup."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.constrain import Constrain
from rich.table import Table
from rich.text import Text

PROSE_WIDTH, TABLE_WIDTH = 100, 160


def show(renderable: RenderableType) -> None:
    if sys.stdout.isatty():
        Console().print(renderable)
    else:
        print(as_text(renderable))


def as_text(renderable: RenderableType) -> str:
    text = io.StringIO()
    console = Console(file=text, width=TABLE_WIDTH, color_system=None, force_jupyter=False)
    console.print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def warning(text: str) -> RenderableType:
    return prose(f"Warning: {text}", "yellow")


def prose(text: str, style: str = "") -> RenderableType:
    return Constrain(Text(text, style), PROSE_WIDTH)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for column, header in enumerate(headers):
        table.add_column(header, justify="right" if column in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
