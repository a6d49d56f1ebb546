"""A folder at a URL, whose files appear only once they are whole. Nodes may have copies of it."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

from cumulon.tiles.errors import FileError
from cumulon.tiles.io.locations import Location, locate

CONCURRENT_REQUESTS = 16
CREATE_TRIES = 10
MAX_PUT_BYTES = 5 * 2**30
MAX_DELETES = 1000
"""The keys that S3 deletes in one request."""
SCRATCH_PREFIX = ".scratch-"
"""A writer that is killed may leave such a file, except in an object store."""

Content = bytes | bytearray | memoryview
Item = TypeVar("Item")


class RemoteFolder:
    def __init__(self, url: str | Location, root: Location | None = None) -> None:
        """Errors name `root`, the folder that the user gave."""
        self._location = locate(url, None) if isinstance(url, str) else url
        self._root = root or self._location
        self._filesystem = self._location.filesystem

    @property
    def is_object_store(self) -> bool:
        """Such a store has no folders, and shows a file only once it is whole."""
        return bool(self._filesystem.async_impl)

    @property
    def is_s3(self) -> bool:
        return "s3" in self._filesystem.protocol

    def subfolder(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self._location.child(name), self._root)

    def url_of(self, name: str) -> str:
        """Without credentials."""
        return str(self._location.child(name))

    def require_writable(self) -> None:
        self.write(probe := f".cumulon-{uuid.uuid4().hex[:12]}", b"")
        self.remove(probe)

    def listing(self) -> dict[str, int]:
        """The size of each file below this folder, by its path in there."""
        inside = f"{self._location.path.rstrip('/')}/"
        with self._reporting_errors("read"):
            self._filesystem.invalidate_cache()
            found = self._filesystem.find(self._location.path, detail=True)
        names = {p.removeprefix(inside): found[p]["size"] for p in found if p.startswith(inside)}
        return {name: size for name, size in names.items() if is_inside(name)}

    def files_at(self, name: str) -> list[str]:
        """The file `name`, or those below a folder of that name."""
        below = [f"{name}/{key}" for key in self.subfolder(name).listing()]
        with self._reporting_errors("read"):
            return [*below, name] if self._filesystem.isfile(self._path(name)) else below

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        # Otherwise s3fs first asks for the size, which costs a request and may be out of date.
        options = {"max_concurrency": 1} if self.is_s3 and start is stop is None else {}
        with self._reporting_errors("read"), suppress(FileNotFoundError):
            return bytes(
                self._filesystem.cat_file(self._path(name), start=start, end=stop, **options)
            )
        return None

    def write(self, name: str, content: Content) -> None:
        """One request to S3, for up to `MAX_PUT_BYTES`."""
        with self._reporting_errors("write"):
            if self.is_object_store:
                options = {"chunksize": MAX_PUT_BYTES} if self.is_s3 else {}
                self._filesystem.pipe_file(self._path(name), bytes(content), **options)
                return
            self._make_folders([name])
            folder = self._path(name).rpartition("/")[0]
            scratch = f"{folder}/{SCRATCH_PREFIX}{uuid.uuid4().hex}"
            try:
                self._filesystem.pipe_file(scratch, bytes(content))
                self._filesystem.mv(scratch, self._path(name))
            except BaseException:
                with suppress(OSError):
                    self._filesystem.rm_file(scratch)
                raise

    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless it exists. Of several that try at once, only one succeeds."""
        for _ in range(CREATE_TRIES):
            try:
                with self._reporting_errors("write"):
                    self._make_folders([name])
                    self._filesystem.pipe_file(self._path(name), content, mode="create")
                return True
            except FileError as error:
                # Each store has its own error for a file that exists, which may be gone again.
                if self.read(name) is not None:
                    return False
                failure = error
        raise failure

    def upload(self, files: Mapping[str, Path]) -> None:
        with self._reporting_errors("write"):
            self._make_folders(files)
            self._each(lambda n: self._filesystem.put_file(str(files[n]), self._path(n)), files)

    def download(self, names: Iterable[str], local: Path) -> None:
        def get(name: str) -> None:
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            self._filesystem.get_file(self._path(name), str(local / name))

        with self._reporting_errors("read"):
            self._each(get, names)

    def move(self, targets: Mapping[str, str]) -> None:
        """Give each file its new name. An object store copies it without sending it again."""

        def move_one(name: str) -> None:
            source, target = self._path(name), self._path(targets[name])
            if self.is_object_store:
                self._filesystem.cp_file(source, target)
                self._filesystem.rm_file(source)
            else:
                self._filesystem.mv(source, target)

        with self._reporting_errors("write"):
            self._make_folders(targets.values())
            self._each(move_one, targets)

    def remove(self, *names: str) -> None:
        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._path(name))

        def remove_batch(start: int) -> None:
            # s3fs's own `rm` takes names for globs, and is silent about keys that were refused.
            paths = [self._path(name) for name in names[start : start + MAX_DELETES]]
            keys = [{"Key": self._filesystem.split_path(path)[1]} for path in paths]
            bucket = self._filesystem.split_path(paths[0])[0]
            reply = self._filesystem.call_s3(
                "delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True}
            )
            self._filesystem.invalidate_cache()
            for refusal in reply.get("Errors", ()):
                if refusal.get("Code") != "NoSuchKey":
                    # Alone, it is tried again if the store was busy, and else shows its error.
                    self._filesystem.rm_file(f"{bucket}/{refusal['Key']}")

        with self._reporting_errors("remove"):
            if self.is_s3 and len(names) > 1:
                self._each(remove_batch, range(0, len(names), MAX_DELETES))
            else:
                self._each(remove_one, names)

    def _path(self, name: str) -> str:
        return self._location.child(name).path

    def _each(self, action: Callable[[Item], object], items: Iterable[Item]) -> None:
        threads = ThreadPoolExecutor(CONCURRENT_REQUESTS if self.is_object_store else 1)
        try:
            # The context holds the caller's traffic meter.
            for done in [threads.submit(copy_context().run, action, item) for item in items]:
                done.result()
        finally:
            threads.shutdown(cancel_futures=True)

    def _make_folders(self, names: Iterable[str]) -> None:
        """An object store has none, and would make a bucket of a misspelt name."""
        if not self.is_object_store:
            for folder in {self._path(name).rpartition("/")[0] for name in names}:
                self._filesystem.makedirs(folder, exist_ok=True)

    @contextmanager
    def _reporting_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each filesystem has error types of its own.
            raise FileError(f"cannot {verb} in {self._root}: {self._root.redact(error)}") from None


def is_inside(name: str) -> bool:
    """Whether a name that came from the store is a file's, and stays below its folder."""
    return not {"", ".", ".."} & set(name.split("/"))
