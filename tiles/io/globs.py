"""Expands a glob so that no file is missed or read twice."""

import glob
import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

Details = dict[str, Mapping[str, Any]]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name


def expand(filesystem: Any, pattern: str) -> Details:
    """The matches, except those that are hidden or inside a folder that matches too."""
    found: Details = filesystem.glob(pattern, detail=True)
    if "file" in filesystem.protocol:
        _add_linked(filesystem, pattern, found, set())
    named = [part for part in pattern.split("/") if is_hidden(part)]

    def is_shown(path: str) -> bool:
        *folders, name = path.rstrip("/").split("/")
        hidden = filter(is_hidden, folders)
        are_named = all(any(fnmatchcase(folder, part) for part in named) for folder in hidden)
        return are_named and not is_hidden(name)

    shown = {PurePosixPath(path): path for path in found if is_shown(path)}
    return {path: found[path] for at, path in shown.items() if shown.keys().isdisjoint(at.parents)}


def _add_linked(filesystem: Any, pattern: str, found: Details, entered: set[str]) -> None:
    """fsspec's wildcards do not enter a link to a folder."""
    parts = pattern.split("/")
    for number, part in enumerate(parts[:-1]):
        if not glob.has_magic(above := "/".join(parts[: number + 1])):
            continue
        rest = "/".join(parts[number + (part != "**") :])
        for link, info in sorted(filesystem.glob(above, detail=True).items()):
            place = f"{os.path.realpath(link)}/{rest}" if info.get("islink") else None
            if place and place not in entered and filesystem.isdir(link):
                entered.add(place)
                known = set(map(os.path.realpath, found))
                more = filesystem.glob(inside := f"{glob.escape(link)}/{rest}", detail=True)
                # A link such as `latest` may lead to files that have matched already.
                found |= {p: more[p] for p in more if os.path.realpath(p) not in known}
                _add_linked(filesystem, inside, found, entered)
