"""A detached run's log: one text file beside its outputs, which outlives the nodes."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime

from cumulon.tiles.errors import FileError, MissingFileError, RunError
from cumulon.tiles.io.locations import Location, locate
from cumulon.tiles.io.remote_folder import RemoteFolder

LOOK_SECONDS = 3.0
DONE, FAILED = "The run is done.\n", "The run has failed.\n"


class RunLog:
    def __init__(self, url: str, places: Collection[Location] = ()) -> None:
        """Whoever may read the bucket can read the log, so the credentials of `places` stay out."""
        self._places = [locate(url, None), *places]
        folder, _, self._name = url.rpartition("/")
        self._folder, self._text, self._lock = RemoteFolder(folder), "", threading.Lock()

    def start(self, line: str) -> None:
        self._append(f"{line}\n")

    def add(self, line: str) -> None:
        """If it cannot be stored, it goes with the next one."""
        with suppress(FileError):
            self._append(f"{datetime.now(UTC):%H:%M:%S} UTC  {line}\n")

    def finish(self, outcome: str) -> None:
        has_failed = any(line.startswith("Error: ") for line in outcome.splitlines())
        self._append(f"{outcome}\n{FAILED if has_failed else DONE}")

    def follow(self, is_running: Callable[[], bool], waits: bool) -> Iterator[str]:
        """The text as it comes. Raises if the run has failed."""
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
                raise RunError("the run's nodes are gone, and its driver never finished its log")
            time.sleep(LOOK_SECONDS)

    def _append(self, text: str) -> None:
        for place in self._places:
            text = place.told(Exception(text))
        with self._lock:
            self._text += text
            self._folder.write(self._name, self._text.encode())
