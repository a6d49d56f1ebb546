"""Terminal text and tables. Every string is wrapped in `Text`, so none is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import RenderableType
from rich.constrain import Constrain
from rich.table import Table
from rich.text import Text

PROSE_WIDTH = 100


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
