"""Reading and writing files, with errors that name the file and the cause."""

import gzip
import io
import json
import os
import tomllib
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import msgspec

from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    CumulonError,
    FileError,
    MissingFileError,
    TooLargeError,
)
from cumulon.tiles.io.disk import copy_access, flush, is_read_only
from cumulon.tiles.units import format_bytes

PathLike = str | os.PathLike[str]
Document = TypeVar("Document")

MAX_JSON_BYTES = 256 * 2**20
MAX_TOML_BYTES = 2**16


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"the {what} must be a path, not {type(path).__name__}")
    return Path(path).expanduser()


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn any failure to read `path` into an error that names the file and the cause."""
    if path.is_dir():
        raise FileError(f"the {what} {path} is a folder, not a file")
    if not path.exists():
        raise MissingFileError(f"the {what} {path} does not exist")
    try:
        if path.is_file() and path.stat().st_size == 0:
            raise BadValueError(f"the {what} {path} is empty")
        yield
    except CumulonError:
        raise
    except (ValueError, OverflowError, EOFError, RecursionError, zlib.error) as error:
        raise BadValueError(f"the {what} {path} is damaged: {error}") from None
    except OSError as error:
        raise FileError(f"cannot read the {what} {path}: {error.strerror or error}") from None


def read_limited(path: Path, what: str, max_bytes: int) -> bytes:
    """The content of a file, which is gzipped if its name says so."""
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        if path.stat().st_size <= max_bytes:
            content: bytes = file.read(max_bytes + 1)
            if len(content) <= max_bytes:
                return content
    raise TooLargeError(f"the {what} {path} is larger than the limit of {format_bytes(max_bytes)}")


def read_text(path: Path, what: str, max_bytes: int) -> str:
    content = io.BytesIO(read_limited(path, what, max_bytes))
    try:
        return io.TextIOWrapper(content, "utf-8-sig").read()
    except UnicodeError:
        raise BadValueError(
            f"the {what} {path} is not UTF-8 text. Save it as CSV UTF-8; if it is gzipped, its "
            "name must end in .gz"
        ) from None


def read_json(path: Path, what: str) -> Any:
    with reading(path, what):
        return _parse_json(read_limited(path, what, MAX_JSON_BYTES), path, what)


def _parse_json(content: bytes, path: PathLike, what: str) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        is_binary = isinstance(error, UnicodeError)
        hint = ". Is it gzipped? Then its name must end in .gz" if is_binary else ""
        raise BadValueError(f"the {what} {path} is not valid JSON: {error}{hint}") from None


def read_toml(path: Path, what: str) -> dict[str, Any]:
    with reading(path, what):
        content = read_limited(path, what, MAX_TOML_BYTES)
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeError:
        raise BadValueError(f"the {what} {path} must be saved as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadValueError(f"the {what} {path} is not valid TOML: {error}") from None


def read_document(path: PathLike, what: str, version: int, schema: type[Document]) -> Document:
    """Read a file of cumulon's own format `what`, as `write_document` saves it."""
    with reading(path := as_path(path, what), what):
        return parse_document(read_limited(path, what, MAX_JSON_BYTES), path, what, version, schema)


def parse_document(
    text: bytes, path: PathLike, what: str, version: int, schema: type[Document]
) -> Document:
    content = _parse_json(text, path, what)
    if not isinstance(content, dict) or content.pop("format", None) != f"cumulon {what}":
        raise BadValueError(f"{path} is not a cumulon {what}")
    # A later version only adds keys, which have defaults.
    if (found := content.pop("version", None)) not in range(1, version + 1):
        raise BadValueError(
            f"the {what} {path} has format version {found!r}, and cumulon reads up to {version}"
        )
    try:
        return msgspec.convert(content, schema, str_keys=True)
    except (msgspec.ValidationError, CumulonError) as error:
        raise BadValueError(f"the {what} {path} is damaged: {error}") from None


def write_document(path: PathLike, what: str, version: int, document: object) -> None:
    with replacing(path) as draft:
        draft.write_text(format_document(what, version, document), encoding="utf-8")


def format_document(what: str, version: int, document: object) -> str:
    content = msgspec.to_builtins(document, enc_hook=lambda numpy_number: numpy_number.item())
    fields = {"format": f"cumulon {what}", "version": version, **content}
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def check_folder(folder: Path) -> None:
    """Refuse a folder that could not be written, before any work is done. Creates nothing."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise FileError(f"cannot write into {folder}: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise FileError(f"cannot write into {folder}: permission denied")


def check_file(path: Path) -> None:
    """Refuse a file that could not be written, before any work is done."""
    check_folder(path.parent)
    if path.is_dir():
        raise FileError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is not a file")
    if path.exists() and is_read_only(path):
        raise FileError(f"cannot write {path}: it is read-only")


def is_json(path: Path) -> bool:
    return path.name.lower().endswith((".json", ".json.gz"))


def make_folder(path: PathLike) -> Path:
    folder = as_path(path, "output folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {folder}: {error.strerror}") from None
    return folder


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError while `path` is written into an error that names the file."""
    try:
        yield
    except CumulonError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a draft that takes the place of `path` on success, and is removed otherwise.

    A link is written through, and an older file's permissions are kept.
    """
    check_file(path := as_path(path, "output file"))
    place = Path(os.path.realpath(path))
    folder = make_folder(place.parent)
    with writing(path), TemporaryDirectory(prefix=".draft-", dir=folder) as private:
        yield (draft := Path(private, path.name))
        flush(draft)
        if place.exists():
            copy_access(place, draft)
        draft.replace(place)
