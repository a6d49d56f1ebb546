"""A folder at a URL, whose files appear only once they are whole. Nodes may have copies of it."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import IO, Any, TypeVar

from cumulon.tiles.errors import CumulonError, FileError, MissingFileError
from cumulon.tiles.io.locations import Location, locate

CONCURRENT_REQUESTS = 64
CREATE_TRIES = 10
MAX_DELETES = 1000
"""The keys that S3 deletes in one request."""
SCRATCH_PREFIX = ".scratch-"
"""A writer that is killed may leave such a file, except in an object store."""
TAG_KEY = "cumulon-tag"
"""In the metadata of a file on S3."""

Content = bytes | bytearray | memoryview
Item = TypeVar("Item")
Result = TypeVar("Result")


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
        # Always the same name, so that the next run removes what a killed one has left.
        self.write(probe := ".cumulon-probe", b"")
        self.remove(probe)

    def listing(self) -> dict[str, int]:
        """The size of each file below this folder, by its path in there."""
        return self._find("")

    def files_at(self, name: str) -> list[str]:
        """The file `name`, or those below a folder of that name."""
        if self.is_s3:
            return [found for found in self._find(name) if f"{found}/".startswith(f"{name}/")]
        below = [f"{name}/{key}" for key in self.subfolder(name).listing()]
        with self._reporting_errors("read"):
            return [*below, name] if self._filesystem.isfile(self._path(name)) else below

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        with self._reporting_errors("read"), suppress(FileNotFoundError):
            return bytes(self._filesystem.cat_file(self._path(name), start=start, end=stop))
        return None

    def write(self, name: str, content: Content) -> None:
        """On S3 it is one request, for up to 5 GiB."""
        with self._replacing(name) as path:
            self._filesystem.pipe_file(path, bytes(content))

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Write a file as a stream. After an error, there is none."""
        with self._replacing(name) as path:
            file = self._filesystem.open(path, "wb")
            try:
                yield file
            except BaseException:
                if self.is_object_store:
                    # Closing it would store what it has so far.
                    file.closed = True
                    with suppress(OSError):
                        file.discard()
                raise
            finally:
                file.close()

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

    def move(self, targets: Mapping[str, str], tag: str) -> None:
        """Give each file its new name, and on S3 a tag. An object store copies it within itself."""

        def move_one(name: str) -> None:
            source, target = self._path(name), self._path(targets[name])
            if self.is_s3:
                # One request for up to 5 GiB, which a kill cannot leave half done.
                tagged = {"Metadata": {TAG_KEY: tag}, "MetadataDirective": "REPLACE"}
                self.call_s3(
                    "copy_object", targets[name], CopySource=self.s3_address(name), **tagged
                )
            elif self.is_object_store:
                self._filesystem.cp_file(source, target)
            else:
                self._filesystem.mv(source, target)

        with self._reporting_errors("write"):
            self._make_folders(targets.values())
            self.for_each(move_one, targets)
        if self.is_object_store:
            self.remove(*targets)

    def tag_of(self, name: str) -> str | None:
        """What a file on S3 was given when it was moved or uploaded in parts."""
        with suppress(MissingFileError):
            return self.call_s3("head_object", name)["Metadata"].get(TAG_KEY)  # type: ignore[no-any-return]
        return None

    def remove(self, *names: str) -> None:
        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._path(name))

        def remove_batch(start: int) -> None:
            # s3fs's own `rm` takes names for globs, and is silent about keys that were refused.
            keys = {self.s3_address(n)["Key"]: n for n in names[start : start + MAX_DELETES]}
            batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            for refusal in self.call_s3("delete_objects", None, Delete=batch).get("Errors", ()):
                # Alone, it is tried again if the store was busy, and else shows its error.
                remove_one(keys[refusal["Key"]])

        with self._reporting_errors("remove"):
            if self.is_s3 and len(names) > 1:
                self.for_each(remove_batch, range(0, len(names), MAX_DELETES))
            else:
                self.for_each(remove_one, names)

    def clear(self) -> None:
        """Remove this folder with all that it holds."""
        self.remove(*self.listing())
        if not self.is_object_store:
            with self._reporting_errors("remove"), suppress(FileNotFoundError):
                self._filesystem.rm(self._location.path, recursive=True)

    def s3_address(self, name: str) -> dict[str, str]:
        bucket, _, key = self._path(name).partition("/")
        return {"Bucket": bucket, "Key": key}

    def call_s3(self, method: str, name: str | None, **arguments: Any) -> Any:
        """A request for which s3fs has no method, about the file `name` or else the bucket."""
        address = self.s3_address(name) if name else {"Bucket": self.s3_address("")["Bucket"]}
        with self._reporting_errors("write"):
            reply = self._filesystem.call_s3(method, **address, **arguments)
        self._filesystem.invalidate_cache()
        return reply

    def for_each(self, action: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Several at once, where the store allows it."""
        threads = ThreadPoolExecutor(CONCURRENT_REQUESTS if self.is_object_store else 1)
        try:
            # The context holds the caller's traffic meter.
            started = [threads.submit(copy_context().run, action, item) for item in items]
            return [each.result() for each in started]
        finally:
            threads.shutdown(cancel_futures=True)

    def _find(self, s3_prefix: str) -> dict[str, int]:
        inside = f"{self._location.path.rstrip('/')}/"
        with self._reporting_errors("read"):
            self._filesystem.invalidate_cache()
            if self.is_s3:
                # One request for 1,000 keys. Given a folder that is empty, s3fs would make three.
                bucket, _, prefix = inside.partition("/")
                found = self._filesystem.find(bucket, prefix=prefix + s3_prefix, detail=True)
            else:
                found = self._filesystem.find(self._location.path, detail=True)
        names = {p.removeprefix(inside): found[p]["size"] for p in found if p.startswith(inside)}
        return {name: size for name, size in names.items() if is_inside(name)}

    def _path(self, name: str) -> str:
        return self._location.child(name).path

    @contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yield the path to write to, so that the file `name` appears only once it is whole."""
        path = self._path(name)
        with self._reporting_errors("write"):
            if self.is_object_store:
                yield path
                return
            self._make_folders([name])
            scratch = f"{path.rpartition('/')[0]}/{SCRATCH_PREFIX}{uuid.uuid4().hex}"
            try:
                yield scratch
                self._filesystem.mv(scratch, path)
            except BaseException:
                with suppress(OSError):
                    self._filesystem.rm_file(scratch)
                raise

    def _make_folders(self, names: Iterable[str]) -> None:
        """An object store has none, and would make a bucket of a misspelt name."""
        if not self.is_object_store:
            for folder in {self._path(name).rpartition("/")[0] for name in names}:
                self._filesystem.makedirs(folder, exist_ok=True)

    @contextmanager
    def _reporting_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (CumulonError, MemoryError):
            raise
        except Exception as error:  # Each filesystem has error types of its own.
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
            raise kind(f"cannot {verb} in {self._root}: {self._root.redact(error)}") from None


def is_inside(name: str) -> bool:
    """Whether a name that came from the store is a file's, and stays below its folder."""
    return not {"", ".", ".."} & set(name.split("/"))
