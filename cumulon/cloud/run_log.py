"""A detached run's log: one text file beside its outputs, which outlives the nodes."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime

from cumulon.tiles.errors import FileError, MissingFileError, RunError
from cumulon.tiles.io.locations import Location, locate
from cumulon.tiles.io.remote_folder import RemoteFolder

DONE, FAILED = "The run is done.\n", "The run has failed.\n"


class RunLog:
    def __init__(
        self, url: str, locations: Collection[Location] = (), poll_seconds: float = 3.0
    ) -> None:
        """Anyone who reads the bucket sees the log, so credentials of `locations` are removed."""
        self._locations, self._poll_seconds = [locate(url, None), *locations], poll_seconds
        folder, _, self._name = url.rpartition("/")
        self._folder, self._text, self._lock = RemoteFolder(folder), "", threading.Lock()

    def start(self, line: str) -> None:
        self._append(f"{line}\n")

    def add(self, line: str) -> None:
        """A line that cannot be stored now is stored with the next one."""
        with suppress(FileError):
            self._append(f"{datetime.now(UTC):%H:%M:%S} UTC  {line}\n")

    def finish(self, outcome: str) -> None:
        has_failed = any(line.startswith("Error: ") for line in outcome.splitlines())
        self._append(f"{outcome}\n{FAILED if has_failed else DONE}")

    def follow(self, is_running: Callable[[], bool], waits: bool) -> Iterator[str]:
        """Yields the text as it is written. Raises if the run has failed."""
        while True:
            was_running, stored = is_running(), self._folder.read(self._name)
            if stored is None and not (was_running and waits):
                raise MissingFileError(f"there is no log at {self._folder.url_of(self._name)}")
            text = (stored or b"").decode(errors="replace")
            yield text[len(self._text) :]
            self._text = text
            if text.endswith(FAILED):
                raise RunError("the run has failed; its log says why")
            if text.endswith(DONE) or not waits:
                return
            if not was_running:
                raise RunError(
                    "the run's nodes are gone, and its driver never finished its log. To keep its "
                    "saved work, go on with the same command and --resume"
                )
            time.sleep(self._poll_seconds)

    def _append(self, text: str) -> None:
        for location in self._locations:
            text = location.redact(Exception(text))
        with self._lock:
            self._text += text
            self._folder.write(self._name, self._text.encode())
