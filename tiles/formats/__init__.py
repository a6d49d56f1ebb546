"""Matrix files. A new format is a module and a row of `OPENERS`."""

from collections.abc import Callable
from pathlib import Path

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import reading
from cumulon.tiles.formats.matrix_market import open_matrix_market
from cumulon.tiles.formats.npy import open_npy
from cumulon.tiles.sources import Source

OPENERS: dict[str, Callable[[Path], Source]] = {"npy": open_npy, "mtx": open_matrix_market}


def open_matrix(path: Path, format: str | None = None) -> Source:
    """Open and check a matrix file. The extension gives the format, unless `format` does."""
    name = str(format or Path(path.name.lower().removesuffix(".gz")).suffix).lower().lstrip(".")
    with reading(path, "matrix file"):
        if name not in OPENERS:
            problem = f"unknown format {format!r} for" if format else "cannot tell the format of"
            choices = " or ".join(f"format={known!r}" for known in OPENERS)
            raise BadValueError(f"{problem} {path}; pass {choices}")
        return OPENERS[name](path)
