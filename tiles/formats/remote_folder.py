"""A folder at a URL. Its files are made on the local disk, and copied there whole."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cumulon.tiles.errors import FileError
from cumulon.tiles.formats.locations import Location, locate


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self._location = locate(url, None)
        self._filesystem = self._location.filesystem

    def url_of(self, name: str) -> str:
        """Without credentials."""
        return str(self._location.child(name))

    def require_writable(self) -> None:
        self.write(probe := f".cumulon-{uuid.uuid4().hex[:12]}", b"")
        self.remove(probe)

    def listing(self, name: str) -> dict[str, int]:
        """The size of each file below `name`, by its path in there."""
        with self._using(name, "read") as at:
            self._filesystem.invalidate_cache()
            found = self._filesystem.find(at.path, detail=True)
        inside = (path for path in found if path.startswith(f"{at.path}/"))
        return {path[len(at.path) + 1 :]: found[path]["size"] for path in inside}

    def read(self, name: str) -> bytes | None:
        with self._using(name, "read") as at, suppress(FileNotFoundError):
            return bytes(self._filesystem.cat_file(at.path))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._using(name, "write") as at:
            self._make_folders([at.path])
            self._filesystem.pipe_file(at.path, content)

    def upload(self, local: Path, name: str) -> None:
        """A file, or a folder. That is mirrored, and files of the same size are not sent again."""
        if local.is_file():
            self._put({name: local})
            return
        there = self.listing(name)
        files = (path for path in local.rglob("*") if path.is_file())
        here = {path.relative_to(local).as_posix(): path for path in files}
        new = {key: path for key, path in here.items() if there.get(key) != path.stat().st_size}
        # Files at the top say what the deeper ones mean, so they go first.
        for is_deep in (False, True):
            self._put({f"{name}/{k}": path for k, path in new.items() if ("/" in k) == is_deep})
        for key in there.keys() - here.keys():
            self.remove(f"{name}/{key}")

    def download(self, name: str, local: Path) -> None:
        for key in self.listing(name):
            if ".." not in key.split("/") and key == key.strip("/") != "":
                with self._using(f"{name}/{key}", "read") as at:
                    (local / key).parent.mkdir(parents=True, exist_ok=True)
                    self._filesystem.get_file(at.path, str(local / key))

    def remove(self, name: str) -> None:
        """One file."""
        with self._using(name, "remove") as at, suppress(FileNotFoundError):
            self._filesystem.rm_file(at.path)

    def _put(self, files: dict[str, Path]) -> None:
        if files:
            paths = [self._location.child(name).path for name in files]
            with self._using(next(iter(files)), "write"):
                self._make_folders(paths)
                self._filesystem.put([str(file) for file in files.values()], paths)

    def _make_folders(self, paths: list[str]) -> None:
        """An object store has none, and would make a bucket of a misspelt name."""
        if not self._filesystem.async_impl:
            for folder in {path.rpartition("/")[0] for path in paths}:
                self._filesystem.makedirs(folder, exist_ok=True)

    @contextmanager
    def _using(self, name: str, verb: str) -> Iterator[Location]:
        try:
            yield self._location.child(name)
        except Exception as error:  # Each filesystem has error types of its own.
            cause = self._location.told(error)
            raise FileError(f"cannot {verb} in {self._location}: {cause}") from None
