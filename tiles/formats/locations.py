"""Files on any fsspec filesystem, and errors about them that give no credential away."""

import glob
import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any
from urllib.parse import unquote

from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    CumulonError,
    FileError,
    MissingFileError,
)
from cumulon.tiles.extras import require_extra
from cumulon.tiles.files import as_path

_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:@]*:(?!\d+/)\S*)@")
# Elsewhere than in HTTP, a "?" with no "=" after it is a wildcard.
_QUERY = re.compile(r"""(https?://[^\s'"?]*)\?[^\s'"]*|\?[^\s'"]*=[^\s'"]*""")
_VERSION_KEYS = ("size", "mtime", "ETag", "etag", "generation")
_DAMAGE = (
    ValueError,
    OverflowError,
    EOFError,
    RecursionError,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Location:
    shown: str
    """The path or URL without its credentials. No other field may enter a message."""
    filesystem: Any = field(repr=False)
    path: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False, default=())
    size_bytes: int = 0
    is_folder: bool = False

    def __str__(self) -> str:
        return self.shown

    @property
    def name(self) -> str:
        return re.split(r"[/\\]", self.shown.partition("::")[0].rstrip("/\\"))[-1]

    @property
    def is_gzipped(self) -> bool:
        return self.name.lower().endswith(".gz")

    @property
    def extension(self) -> str:
        _, dot, extension = self.name.lower().removesuffix(".gz").rpartition(".")
        return extension if dot else ""

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    def open(self, **options: Any) -> IO[bytes]:
        file: IO[bytes] = self.filesystem.open(self.path, "rb", **options)
        return file

    def child(self, name: str) -> "Location":
        first, link, rest = self.shown.partition("::")
        shown = f"{first.rstrip('/')}/{name}{link}{rest}"
        return Location(shown, self.filesystem, f"{self.path.rstrip('/')}/{name}", self.secrets)

    def exists(self) -> bool:
        with self.reading():
            return bool(self.filesystem.exists(self.path))

    def stamp(self) -> str:
        """Changes whenever the file does, or a file in the folder."""
        with self.reading():
            self.filesystem.invalidate_cache(self.path)
            if self.is_folder and not self.is_local:
                return ""
            find = self.filesystem.find
            infos = (
                find(self.path, detail=True).values()
                if self.is_folder
                else [self.filesystem.info(self.path)]
            )
        return repr([[str(info.get(key)) for key in _VERSION_KEYS] for info in infos])

    def matches(self) -> list["Location"]:
        """What is here, or else what this matches as a glob, in natural order."""
        with self.reading():
            try:
                return [self._described(self.filesystem.info(self.path))]
            except FileNotFoundError:
                if not glob.has_magic(_bare(self.path)):
                    raise
            found = self._listed(self.filesystem.glob(self.path, detail=True))
        if not (found := [match for match in found if not _is_hidden(match.name)]):
            raise MissingFileError(f"no matrix file matches {self}")
        return found

    def files(self) -> list["Location"]:
        """The files below this folder in natural order, but for markers such as _SUCCESS."""
        with self.reading():
            found = self._listed(self.filesystem.find(self.path, detail=True))
        inside = len(self.path.rstrip("/"))
        return [file for file in found if not any(map(_is_hidden, file.path[inside:].split("/")))]

    def _listed(self, details: Mapping[str, Mapping[str, Any]]) -> list["Location"]:
        found = []
        for path in sorted(details, key=_natural_order):
            shown = path if self.is_local else _bare(self.filesystem.unstrip_protocol(path))
            # A listing gives the size of a link, not that of its file.
            info = self.filesystem.info(path) if details[path].get("islink") else details[path]
            found.append(replace(self, shown=shown, path=path)._described(info))
        return found

    def _described(self, info: Mapping[str, Any]) -> "Location":
        size_bytes = -1 if info.get("size") is None else info["size"]
        return replace(self, size_bytes=size_bytes, is_folder=info["type"] == "directory")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Restate whatever goes wrong while this file is read as one clear error."""
        try:
            yield
        except (CumulonError, MemoryError):
            raise
        except FileNotFoundError as error:
            # Over HTTP, a refused password or connection also arrives as this error.
            cause = f", or is out of reach: {self.told(error.__cause__)}" * bool(error.__cause__)
            raise MissingFileError(f"the matrix file {self} does not exist{cause}") from None
        except _DAMAGE as error:
            raise BadValueError(f"the matrix file {self} is damaged: {self.told(error)}") from None
        except Exception as error:  # each filesystem and codec has error types of its own
            raise FileError(f"cannot read the matrix file {self}: {self.told(error)}") from None

    def changed(self) -> BadValueError:
        return BadValueError(f"the matrix file {self} has changed since it was loaded")

    def told(self, error: BaseException | None) -> str:
        """Its message, without credentials."""
        text = str(getattr(error, "strerror", None) or error) or type(error).__name__
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return _bare(text)


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def locate(path: object, storage_options: Mapping[str, Any] | None) -> Location:
    import fsspec

    if not isinstance(storage_options, Mapping | None):
        kind = type(storage_options).__name__
        raise BadTypeError(f"storage_options must be a dict, not {kind}")
    if not is_url(path):
        local = as_path(path, "matrix file")
        shown = _bare(re.sub(r"^(\w\w+):/", r"\1://", os.fspath(local)))
        if storage_options:
            raise BadValueError(f"storage_options applies to URLs, and {shown} is a local path")
        return Location(shown, fsspec.filesystem("file"), local.absolute().as_posix())
    path = str(path)
    passwords = [user[:-1].partition(":")[2] for user in _USER.findall(path)]
    hidden = [*passwords, *map(unquote, passwords), *_texts(storage_options)]
    # Blanking out very short values, such as "r", would garble the message.
    secrets = tuple(sorted({text for text in hidden if len(text) > 3}, key=len, reverse=True))
    unopened = Location(_bare(path), None, "", secrets)
    try:
        if re.search(r"(^|::)s3a?://", path):
            require_extra("aws", "s3fs")
        filesystem, inner_path = fsspec.url_to_fs(path, **(storage_options or {}))
    except Exception as error:
        raise FileError(f"cannot open {unopened}: {unopened.told(error)}") from None
    return replace(unopened, filesystem=filesystem, path=inner_path)


def _bare(text: str) -> str:
    """Without the users, passwords and signed queries of any URLs."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name


def _natural_order(path: str) -> list[Any]:
    return [int(run) if odd % 2 else run for odd, run in enumerate(re.split(r"(\d+)", path))]
