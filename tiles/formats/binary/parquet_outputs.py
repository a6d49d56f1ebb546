"""The Parquet folders that cumulon writes, whose manifest says what parts they must have."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import (
    PARQUET_MANIFEST,
    PARQUET_MANIFEST_VERSION,
    as_table,
    part_stamp,
)
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import check_supported


class Part(NamedTuple):
    rows: int
    stamp: str | None


class Manifest(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stamps: list[str] | None
    """Of the parts, in order. Version 1 has none."""
    column_labels: NDArray[Any] | None = None


def read_manifest(folder: Location) -> Manifest | None:
    """None if the folder is not one of cumulon's outputs."""
    if not (file := folder.child(PARQUET_MANIFEST)).exists():
        return None
    with file.reading(), file.open() as stream:
        fields = json.load(stream)
        if (version := fields.get("version", 1)) > PARQUET_MANIFEST_VERSION:
            raise BadValueError(f"{file} is of version {version}; upgrade cumulon to read it")
        shape, dtype = tuple(map(int, fields["shape"])), np.dtype(fields["dtype"])
        check_supported(f"the matrix file {folder}", shape, dtype)
        if version == 1:
            return Manifest(shape, dtype, None)
        stamps = [part_stamp(fields["id"], number) for number in range(fields["parts"])]
        if (names := fields.get("column_labels")) is not None:
            names = np.array(list(map(str, names)), object).reshape(as_table(shape)[1])
        return Manifest(shape, dtype, stamps, names)


def check_parts(folder: Location, manifest: Manifest, part_of: Callable[[Location], Part]) -> None:
    """Refuse an output that has lost a part, or holds one that was not written with it."""
    files = [file for file in folder.files() if file.extension == "parquet"]
    parts = list(map(part_of, files))
    if manifest.stamps is not None:
        if len(parts) < len(manifest.stamps):
            raise damaged(folder, manifest, f"has {len(parts):,} of {len(manifest.stamps):,} parts")
        for number, (file, part) in enumerate(zip(files, parts, strict=True)):
            if [part.stamp] != manifest.stamps[number : number + 1]:
                raise damaged(folder, manifest, f"{file.name} is not its part {number}")
    rows = sum(part.rows for part in parts)
    if math.prod(manifest.shape) and rows != as_table(manifest.shape)[0]:
        raise damaged(folder, manifest, f"its parts have {rows:,} rows")


def damaged(folder: Location, manifest: Manifest, problem: str) -> BadValueError:
    return BadValueError(
        f"the matrix file {folder} is damaged: it was written with shape {manifest.shape}, and "
        f"{problem}. If that is on purpose, delete its {PARQUET_MANIFEST}"
    )
