"""Files on any fsspec filesystem, and error messages about them that show no credentials."""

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
from cumulon.tiles.io.confinement import current_confinement
from cumulon.tiles.io.files import PathLike, as_path
from cumulon.tiles.io.globs import expand, is_hidden
from cumulon.tiles.io.remote.metered import metered
from cumulon.tiles.io.stamps import Listing

_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:@]*:(?!\d+/)\S*)@")
# Elsewhere than in HTTP, a "?" with no "=" after it is a wildcard.
_QUERY = re.compile(r"""(https?://[^\s'"?]*)\?[^\s'"]*|\?[^\s'"]*=[^\s'"]*""")
_DAMAGED_FILE_ERRORS = (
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
    stamp: int | None = field(repr=False, default=None)
    """Of the version that was loaded. Each read of an input checks it."""
    listing: Listing | None = field(repr=False, compare=False, default=None)
    """The same for the files of a folder."""
    loaded_at: float | None = field(repr=False, compare=False, default=None)
    """In their place, for a folder that cannot be listed: seconds of the epoch."""

    def __str__(self) -> str:
        return self.shown

    @property
    def name(self) -> str:
        whole = self.path if self.is_local else self.shown.partition("::")[0]
        return re.split(r"[/\\]", whole.rstrip("/\\"))[-1]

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

    @property
    def is_http(self) -> bool:
        return "http" in self.filesystem.protocol

    @property
    def parent(self) -> "Location":
        first, link, rest = self.shown.partition("::")
        shown = f"{first.rstrip('/').rpartition('/')[0]}{link}{rest}"
        path = self.path.rstrip("/").rpartition("/")[0]
        return Location(shown, self.filesystem, path, self.secrets)

    def open(self, **options: Any) -> IO[bytes]:
        file: IO[bytes] = self.filesystem.open(self.path, "rb", **options)
        return file

    def child(self, name: str) -> "Location":
        first, link, rest = self.shown.partition("::")
        shown = f"{first.rstrip('/')}/{name}{link}{rest}"
        return Location(shown, self.filesystem, f"{self.path.rstrip('/')}/{name}", self.secrets)

    def child_as_loaded(self, name: str) -> "Location | None":
        """None if the folder had no such file."""
        if self.listing is None:
            return replace(self.child(name), size_bytes=-1, loaded_at=self.loaded_at)
        if (found := self.listing.find(name)) is None:
            return None
        return replace(self.child(name), size_bytes=found[0], stamp=found[1])

    def exists(self) -> bool:
        with self.reading():
            return bool(self.filesystem.exists(self.path))

    def details(self) -> dict[str, Mapping[str, Any]]:
        """What the store says now of this file, under the name "", or of each file in this folder.

        A folder on a web server cannot be listed, and has none.
        """
        with self.reading():
            self.filesystem.invalidate_cache(self.path)
            if not self.is_folder:
                return {"": self.filesystem.info(self.path)}
            found = {} if self.is_http else self.filesystem.find(self.path, detail=True)
        inside = len(self.path.rstrip("/")) + 1
        return {path[inside:]: info for path, info in found.items()}

    def matches(self) -> list["Location"]:
        """What is here, or else what this matches as a glob, in natural order."""
        with self.reading():
            try:
                return [self._with_info(self.filesystem.info(self.path))]
            except FileNotFoundError:
                if not glob.has_magic(without_credentials(self.path)):
                    raise
            found = self._from_listing(expand(self.filesystem, self.path))
        if not found:
            raise MissingFileError(f"no matrix file matches {self}")
        return found

    def files(self) -> list["Location"]:
        """The files below this folder in natural order, except markers such as _SUCCESS."""
        with self.reading():
            found = self._from_listing(self.filesystem.find(self.path, detail=True))
        inside = len(self.path.rstrip("/"))
        return [file for file in found if not any(map(is_hidden, file.path[inside:].split("/")))]

    def _from_listing(self, details: Mapping[str, Mapping[str, Any]]) -> list["Location"]:
        found = []
        for path in sorted(details, key=_natural_order):
            url = without_credentials(self.filesystem.unstrip_protocol(path))
            shown = path if self.is_local else url
            # A listing gives the size of a link, not that of its file.
            info = self.filesystem.info(path) if details[path].get("islink") else details[path]
            found.append(replace(self, shown=shown, path=path)._with_info(info))
        return found

    def _with_info(self, info: Mapping[str, Any]) -> "Location":
        size_bytes = -1 if info.get("size") is None else info["size"]
        return replace(self, size_bytes=size_bytes, is_folder=info["type"] == "directory")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn any failure to read this file into an error that names it and the cause."""
        try:
            yield
        except (CumulonError, MemoryError):
            raise
        except FileNotFoundError as error:
            # Over HTTP, a refused password or connection also arrives as this error.
            cause = (
                f", or is out of reach: {self.redact(error.__cause__)}" if error.__cause__ else ""
            )
            raise MissingFileError(f"the matrix file {self} does not exist{cause}") from None
        except _DAMAGED_FILE_ERRORS as error:
            raise BadValueError(
                f"the matrix file {self} is damaged: {self.redact(error)}"
            ) from None
        except Exception as error:  # each filesystem and codec has error types of its own
            raise FileError(f"cannot read the matrix file {self}: {self.redact(error)}") from None

    def changed(self) -> BadValueError:
        return BadValueError(f"the matrix file {self} has changed since it was loaded")

    def redact(self, error: BaseException | None) -> str:
        """The error's message, without credentials."""
        text = str(getattr(error, "strerror", None) or error) or type(error).__name__
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return without_credentials(text)


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def as_local(path: PathLike) -> PathLike:
    """The path of a file:// URL. Anything else stays as it is."""
    if isinstance(path, str) and path.startswith(("file://", "local://")):
        return locate(path, None).path
    return path


def locate(path: object, storage_options: Mapping[str, Any] | None) -> Location:
    import fsspec

    if not isinstance(storage_options, Mapping | None):
        kind = type(storage_options).__name__
        raise BadTypeError(f"storage_options must be a dict, not {kind}")
    if not is_url(path):
        local = as_path(path, "matrix file")
        shown = without_credentials(re.sub(r"^(\w\w+):/", r"\1://", os.fspath(local)))
        if storage_options:
            raise BadValueError(f"storage_options applies to URLs, and {shown} is a local path")
        return Location(shown, _local_disk(), local.absolute().as_posix())
    path = str(path)
    passwords = [user[:-1].partition(":")[2] for user in _USER.findall(path)]
    hidden = [*passwords, *map(unquote, passwords), *_texts(storage_options)]
    # Blanking out very short values, such as "r", would garble the message.
    secrets = tuple(sorted({text for text in hidden if len(text) > 3}, key=len, reverse=True))
    unopened = Location(without_credentials(path), None, "", secrets)
    try:
        if re.search(r"(^|::)s3a?://", path):
            require_extra("aws", "s3fs")
        filesystem, inner_path = fsspec.url_to_fs(path, **(storage_options or {}))
        filesystem = metered(filesystem)
    except Exception as error:
        raise FileError(f"cannot open {unopened}: {unopened.redact(error)}") from None
    return replace(unopened, filesystem=filesystem, path=inner_path)


def _local_disk() -> Any:
    import fsspec

    from cumulon.tiles.io.confined_files import ConfinedFileSystem

    confinement = current_confinement()
    return ConfinedFileSystem(confinement) if confinement else fsspec.filesystem("file")


def without_credentials(text: str) -> str:
    """Without the users, passwords and signed queries of any URLs."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _natural_order(path: str) -> list[Any]:
    return [int(run) if odd % 2 else run for odd, run in enumerate(re.split(r"(\d+)", path))]
