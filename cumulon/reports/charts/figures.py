"""What all plots share. They never touch pyplot, so they need no display and share no state."""

import base64
import io
from typing import Any

from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike, replacing
from cumulon.tiles.units import format_dollars

DPI = 130
BLUE, ORANGE, INK = "#2166ac", "#e08214", "#222222"
STAR: dict[str, Any] = {
    "marker": "*",
    "linestyle": "none",
    "markersize": 17,
    "markerfacecolor": "gold",
    "markeredgecolor": INK,
    "clip_on": False,
    "zorder": 5,
}


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(path) as draft:
        kind = draft.suffix.lower().lstrip(".") or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise BadValueError(f"cannot draw {path}: use .png, .svg or .pdf")
        figure.savefig(draft, format=kind, dpi=DPI)


def data_url(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=DPI)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def new_figure(title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend(figure: Figure, handles: list[Artist] | None = None) -> None:
    handles = handles or figure.axes[0].get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)


def escape_dollars(text: str) -> str:
    """Two bare dollar signs in one label would be typeset as mathematics."""
    return text.replace("$", "\\$")


def money(amount: float) -> str:
    return escape_dollars(format_dollars(amount))


def money_ticks() -> ticker.Formatter:
    return ticker.FuncFormatter(lambda amount, _: money(amount))
