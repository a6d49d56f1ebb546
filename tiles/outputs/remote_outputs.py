"""A folder at a URL that gets a run's outputs."""

import shlex
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain

from cumulon.tiles.errors import BadValueError, CumulonError, FileError, RunError, warn
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.formats.writing.draft import Draft
from cumulon.tiles.io.locations import is_url, without_credentials
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.outputs.draft_folder import DRAFTS, DraftFolder, removing_dead_drafts
from cumulon.tiles.outputs.remote_commit import (
    Journal,
    commit,
    finish_killed_commit,
    lock_and_recover,
)
from cumulon.tiles.outputs.remote_draft import RemoteDraft
from cumulon.tiles.outputs.replaceable import require_our_folder, twin_of


class RemoteOutputs:
    def __init__(
        self, url: str, names: Sequence[str], overwrite: bool, draft_id: str | None = None
    ) -> None:
        self._url, self._folder, self._overwrite = url, RemoteFolder(url), overwrite
        self._run = DraftFolder(self._folder, draft_id or uuid.uuid4().hex[:12])
        self._lease = self._run.lease()
        self._drafts = {name: RemoteDraft(self._run, name) for name in names}
        self._is_kept = self._is_committed = False

    def shown(self, name: str) -> str:
        return self._folder.url_of(name)

    def loadable(self, name: str) -> str:
        first, link, rest = self._url.partition("::")
        return f"{first.rstrip('/')}/{name}{link}{rest}"

    def draft_of(self, name: str) -> RemoteDraft:
        return self._drafts[name]

    def places(self) -> list[str]:
        twins = filter(self._folder.files_at, filter(None, map(twin_of, self._drafts)))
        return [self.shown(name) for name in (*self._drafts, *twins)]

    def check(self) -> None:
        self._folder.require_writable()
        finish_killed_commit(self._folder)
        try:
            self._older_files()
        except FileError:
            # In the middle of another run's commit, its output looks like a foreign folder.
            with lock_and_recover(self._folder):
                self._older_files()

    @contextmanager
    def drafting(self, sinks: Sequence[Sink]) -> Iterator[list[Sink]]:
        with removing_dead_drafts(self._folder, tuple(self._drafts)), self._lease.held(waits=True):
            try:
                yield self._start(sinks)
            finally:
                self._discard()

    @contextmanager
    def committed(self, approve: Callable[[Mapping[str, Draft]], None]) -> Iterator[None]:
        with self._keeping_the_draft(FileError):
            try:
                files = self._folder.for_each(RemoteDraft.finish, self._drafts.values())
            except RunError:
                # Parts are also missing if another run took this one for dead.
                self._lease.require_held()
                raise
        new = tuple(chain.from_iterable(files))
        approve(self._drafts)
        uploads = {n: draft.state.upload for n, draft in self._drafts.items() if draft.state.upload}
        with ExitStack() as lock:
            with self._keeping_the_draft(FileError, RunError):
                lease = lock.enter_context(lock_and_recover(self._folder))
                journal = Journal(self._run.id, tuple(self._older_files()), new, uploads)
                self._lease.require_held()
                commit(self._folder, journal, lease)
            self._is_committed = True
            yield

    def commit_kept_draft(self) -> list[str]:
        """Save the outputs of a run that has ended, and return their URLs."""
        with self._lease.held(waits=False):
            if not (record := self._run.read_record()):
                raise FileError(f"there is no draft at {self._run.url}")
            self._drafts = {name: RemoteDraft(self._run, name, record[name]) for name in record}
            if self._run.is_being_committed:
                finish_killed_commit(self._folder)
            else:
                with self.committed(lambda _: None):
                    self._discard()
        return list(map(self.shown, record))

    def _start(self, sinks: Sequence[Sink]) -> list[Sink]:
        with ExitStack() as unrecorded:
            for sink in sinks:
                name = sink.draft.name
                self._drafts[name] = draft = self._drafts[name].started(sink.parts)
                for upload in self._run.uploads(name, draft.state):
                    unrecorded.callback(upload.abort)
            self._run.write_record({name: draft.state for name, draft in self._drafts.items()})
            unrecorded.pop_all()
        started = [replace(sink, draft=self._drafts[sink.draft.name]) for sink in sinks]
        for sink in started:
            sink.start()
        return started

    @contextmanager
    def _keeping_the_draft(self, *errors: type[CumulonError]) -> Iterator[None]:
        try:
            yield
        except errors as error:
            self._is_kept = True
            raise type(error)(
                f"{error}. The outputs are kept, and billed, until another run into that folder "
                f"finishes. To save them: cumulon commit {shlex.quote(self._run.url)}"
            ) from None

    def _discard(self) -> None:
        try:
            if self._is_committed:
                self._run.remove_files()
            elif not self._is_kept:
                self._run.remove()
        except FileError as error:
            warn(f"the outputs' drafts stay, and are billed, until the next run there: {error}")

    def _older_files(self) -> list[str]:
        """Refuses a folder that is not an older output."""
        names = [*self._drafts, *filter(None, map(twin_of, self._drafts))]
        found = self._folder.for_each(self._folder.files_at, names)
        for name, files in () if self._overwrite else zip(names, found, strict=True):
            below = (file.partition("/")[2] for file in files if file != name)
            require_our_folder(self.shown(name), below, self._folder.subfolder(name).read)
        return list(chain.from_iterable(found))


def commit_kept_draft(url: str, overwrite: bool) -> list[str]:
    """Save the outputs that a failed commit has kept at `url`, and return their URLs."""
    first, link, rest = url.partition("::")
    out, _, draft_id = first.rstrip("/").rpartition(f"/{DRAFTS}/")
    if not is_url(out) or "/" in draft_id:
        raise BadValueError(
            f"{without_credentials(url)} is not a draft, whose URL ends in /{DRAFTS}/ID"
        )
    try:
        return RemoteOutputs(f"{out}{link}{rest}", [], overwrite, draft_id).commit_kept_draft()
    except TimeoutError:
        raise FileError(f"the run of {without_credentials(url)} is still going") from None
