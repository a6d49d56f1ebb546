"""Matrix files. A new format is a module with `open_files`, and a row of `FORMATS`."""

import importlib
import re
from dataclasses import replace
from typing import Any, NamedTuple

from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.formats.conventions import PARQUET_EXTENSIONS
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.opened import FileSource, OpenedMatrix
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.versions import with_versions
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.io.locations import Location


class Format(NamedTuple):
    module: str
    """Imported at first use, since its libraries are slow to load."""
    extensions: tuple[str, ...]
    options: tuple[str, ...] = ()
    is_text: bool = False
    function: str = "open_files"


_TABLE = ("columns", "header", "delimiter", "decimal", "thousands", "skip_rows", "encoding")
_CSV = (*_TABLE, "keep_empty_rows", "index_col")
_PAIRS = (*_TABLE, "relabel", "duplicates")
_SVMLIGHT = ("zero_based", "n_features", "encoding")

FORMATS = {
    "npy": Format("binary.npy", ("npy",)),
    "npz": Format("binary.npz", ("npz",), ("array",)),
    "mtx": Format("text.matrix_market", ("mtx", "mm"), (), True),
    "csv": Format("text.delimited", ("csv", "tsv"), _CSV, True),
    "parquet": Format("binary.parquet", PARQUET_EXTENSIONS, ("columns", "index_col")),
    "zarr": Format("binary.zarr_arrays", ("zarr",), ("array",)),
    "svmlight": Format("text.svmlight", ("svmlight", "svm", "libsvm"), _SVMLIGHT, True),
    "edges": Format("pairs.matrix", ("edges", "edgelist"), _PAIRS, True, "open_edges"),
    "triplets": Format("pairs.matrix", ("triplets",), _PAIRS, True, "open_triplets"),
    "parts": Format("graph_parts.opening", ("parts",)),
}
_BY_EXTENSION = {ext: name for name, format in FORMATS.items() for ext in format.extensions}
_CHOICES = f"pass format= with one of {', '.join(map(repr, [*FORMATS, 'tsv']))}"
_USE_A_GLOB = "name the files to read with a glob, such as folder/*.csv"
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|.*\.(md|pdf|png|jpe?g|html)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


def open_matrix(location: Location, format: str | None, options: Options) -> OpenedMatrix:
    """Open and check a file, folder or glob. Extensions give the format, unless `format` does."""
    name = None if format is None else _BY_EXTENSION.get(str(format).lower().lstrip("."))
    if format is not None and name is None:
        raise BadValueError(f"unknown format {format!r} for {location}; {_CHOICES}")
    if str(format).lower() == "tsv" and options.delimiter is None:
        options = replace(options, delimiter="\t")
    name, files = _find_files(location, name)
    given = {option: value for option, value in vars(options).items() if value is not None}
    for option in given:
        if option not in FORMATS[name].options:
            taken = ", ".join(f"{known}=" for known in FORMATS[name].options) or "no options"
            raise BadValueError(
                f"{option}= does not apply to {location}: the format {name!r} takes {taken}"
            )
    for file in files:
        if file.size_bytes == 0 and not file.is_folder:
            raise BadValueError(f"the matrix file {file} is empty")
        if file.is_gzipped and not FORMATS[name].is_text:
            raise BadValueError(f"the matrix file {file} is gzipped; unzip it, so that it can seek")
    module = importlib.import_module(f"{__name__}.{FORMATS[name].module}")
    files, version = with_versions(files)
    opened: OpenedMatrix = getattr(module, FORMATS[name].function)(location, files, options)
    watched: dict[str, Any] = {"files": tuple(files), "options": given, "version": version}
    if isinstance(opened.source, FileSource):
        is_cheap = name == "npy" and location.is_local
        return replace(opened, source=WatchedSource(opened.source, is_cheap, **watched))
    if isinstance(opened.source, EntrySource):
        return replace(opened, source=replace(opened.source, **watched))
    return opened


def _find_files(location: Location, name: str | None) -> tuple[str, list[Location]]:
    """The format and its files."""
    if "zarr" in (name, name or location.extension) and _is_zarr(location):
        # Over HTTP, a folder cannot be looked at.
        return "zarr", [replace(location, is_folder=True)]
    matches = location.matches()
    if name in (None, "zarr") and all(match.is_folder and _is_zarr(match) for match in matches):
        return "zarr", matches
    if name == "zarr":
        raise BadValueError(f"{location} is not a Zarr array: it has no zarr.json or .zarray")
    files = [file for match in matches for file in (match.files() if match.is_folder else [match])]
    found = sorted({_BY_EXTENSION.get(file.extension, "") for file in files} - {"", "zarr"})
    if name is None and len(found) > 1:
        raise BadValueError(f"{location} has files of the formats {listed(found)}; {_USE_A_GLOB}")
    name = name or next(iter(found), None) or _BY_EXTENSION.get(location.extension)
    if matches[0].is_folder and not (name and files):
        raise FileError(f"{location} is a folder with no files of a known format; {_CHOICES}")
    if name is None:
        raise BadValueError(f"cannot tell the format of {location}; {_CHOICES}")
    stored_as = "parquet" if name in ("edges", "triplets") and "parquet" in found else name
    if stored_as in found:
        others = [file.name for file in files if _BY_EXTENSION.get(file.extension) != stored_as]
        if others := [other for other in others if not _DOCUMENT.fullmatch(other)]:
            raise BadValueError(
                f"{location} also has {listed(others)}, which may hold rows but are not named as "
                f"files of the format {stored_as!r}; {_USE_A_GLOB}"
            )
        files = [file for file in files if _BY_EXTENSION.get(file.extension) == stored_as]
    if FORMATS[stored_as].is_text:
        # Spark and Hadoop write an empty file for each partition with no rows.
        files = [file for file in files if file.size_bytes] or files
    return name, files


def _is_zarr(location: Location) -> bool:
    return any(location.child(name).exists() for name in ("zarr.json", ".zarray", ".zgroup"))
