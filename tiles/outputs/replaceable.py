"""What an output may replace without `overwrite`."""

import glob
import os
import re
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from cumulon.tiles.errors import FileError
from cumulon.tiles.formats.conventions import ALL_CHUNKS_WRITTEN, PARQUET_MANIFEST
from cumulon.tiles.io.disk import tree
from cumulon.tiles.io.locations import as_local, is_url, locate, without_credentials

_ZARR_METADATA = "zarr.json"
_PARQUET_FILE = re.compile(rf"part-\d+\.parquet|{re.escape(PARQUET_MANIFEST)}")
_NPZ_MEMBER = re.compile(r"(arr_0|format|shape|data|indices|indptr|row|col|coords|_is_array)\.npy")
_ZARR_FILE = re.compile(r"zarr\.json|c(/\d+)*")


def refusal(place: object, cause: str) -> FileError:
    return FileError(
        f"will not write {place}: {cause}. Choose another name or folder, or allow it with "
        "--overwrite or overwrite=True"
    )


def twin_of(name: str) -> str | None:
    """An output is NAME.npy while it is dense and NAME.npz once sparse; each replaces the other."""
    stem, _, suffix = name.rpartition(".")
    return {"npy": f"{stem}.npz", "npz": f"{stem}.npy"}.get(suffix)


def require_our_twin(place: object, twin: str) -> None:
    """Refuse an output that would remove the .npz file `twin`, if that has arrays of its own."""
    location, members = locate(twin, None), []
    with location.reading(), suppress(zipfile.BadZipFile):
        if location.filesystem.isfile(location.path):
            with location.open() as file, zipfile.ZipFile(file) as archive:
                members = archive.namelist()
    for member in members:
        if not _NPZ_MEMBER.fullmatch(member):
            array = member.removesuffix(".npy")
            raise refusal(
                place,
                f"it would replace {location.name}, whose array {array!r} cumulon did not write",
            )


def require_our_folder(
    place: object, names: Iterable[str], read: Callable[[str], bytes | None]
) -> None:
    """Refuse a folder with the files `names`, unless it is an older output and no more."""
    if not (names := [name for name in names if PurePosixPath(name).name != ".DS_Store"]):
        return
    if _ZARR_METADATA in names and ALL_CHUNKS_WRITTEN.encode() in (read(_ZARR_METADATA) or b""):
        belongs = _ZARR_FILE
    elif PARQUET_MANIFEST in names:
        belongs = _PARQUET_FILE
    else:
        raise refusal(place, f"it is a folder that cumulon did not write, with {min(names)} in it")
    for name in names:
        if not belongs.fullmatch(name):
            raise refusal(place, f"it holds {name}, which cumulon did not write")


def changes_input(place: str, loaded: str) -> bool:
    """Whether writing at `place` would change what `cm.load(loaded)` gives. Both may be URLs."""
    place, loaded = (str(as_local(path.rpartition("::")[2])) for path in (place, loaded))
    if is_url(place) or is_url(loaded):
        return is_url(place) and is_url(loaded) and _changes_remote(place, loaded)
    # A link is written through, and is itself a name in its folder.
    folder, name = os.path.split(Path(place).expanduser())
    places = [Path(os.path.realpath(Path(folder, name))), Path(os.path.realpath(folder), name)]
    if any(_matches(os.path.realpath(loaded), str(each)) for each in places):
        return True
    around = {_file_id(path) for each in places for path in (each, *each.parents)} - {None}
    found = [loaded] if os.path.lexists(loaded) else glob.glob(loaded, recursive=True)  # noqa: PTH207
    links = [path for each in found for path in tree(Path(each).resolve()) if path.is_symlink()]
    return any(
        _file_id(path) in around or Path(os.path.realpath(path)).is_relative_to(places[0])
        for path in (*map(Path, found), *links)
    )


def _changes_remote(place: str, loaded: str) -> bool:
    from fsspec.registry import known_implementations

    place, loaded = without_credentials(place), without_credentials(loaded)
    (kind, place), (other, loaded) = (url.split("://", 1) for url in (place, loaded))
    # One store may have several schemes, such as s3 and s3a.
    classes = {known_implementations.get(each, {}).get("class", each) for each in (kind, other)}
    place, loaded = place.strip("/"), loaded.strip("/")
    return len(classes) == 1 and (_matches(loaded, place) or loaded.startswith(f"{place}/"))


def _matches(pattern: str, path: str) -> bool:
    """Whether a name or a glob stands for `path`, or for a folder that holds it."""
    from fsspec.utils import glob_translate

    paths = [path, *map(str, PurePosixPath(path).parents)]
    if pattern in paths or not glob.has_magic(pattern):
        return pattern in paths
    try:
        return any(re.match(glob_translate(pattern), each) for each in paths)
    except (ValueError, re.error):
        # It is a name, then, that only looks like a glob.
        return False


def _file_id(path: Path) -> tuple[int, int] | None:
    """The same under every name of a file, as on a disk that ignores case."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino
