"""The hidden folder at a URL in which one run builds its outputs, and its removal.

A living run holds its folder's lease. Whoever can take that lease may remove the folder.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cumulon.tiles.errors import BadValueError, CumulonError
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.io.files import format_document, parse_document
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.multipart import MultipartUpload, open_uploads
from cumulon.tiles.io.remote_folder import RemoteFolder, is_inside

DRAFTS = ".cumulon-commit/drafts"
JOURNAL = ".cumulon-commit/journal.json"
RECORD = "draft.json"
RECORD_VERSION = 1
_WHAT = "draft record"


@dataclass(frozen=True)
class DraftedOutput:
    parts: Parts
    upload: str | None = None
    """The id of the multipart upload at the output's own name."""
    sections: tuple[str, ...] = ()
    """The ids of the uploads that take its pieces, if they are too many for that one."""


@dataclass(frozen=True)
class Record:
    outputs: dict[str, DraftedOutput]

    def __post_init__(self) -> None:
        if not all(is_inside(name) and "/" not in name for name in self.outputs):
            raise BadValueError("it names files outside its folder")


@dataclass(frozen=True)
class DraftFolder:
    """Its methods give names in `out`, the output folder."""

    out: RemoteFolder
    id: str

    @property
    def url(self) -> str:
        return self.out.url_of(self.path(""))

    def path(self, name: str) -> str:
        return f"{DRAFTS}/{self.id}/{name}".rstrip("/")

    def new(self, name: str) -> str:
        """Where a file waits for the commit."""
        return self.path(f"new/{name}")

    def piece(self, name: str, number: int | str) -> str:
        return self.path(f"pieces/{name}/{number}")

    def uploads(self, name: str, output: DraftedOutput) -> list[MultipartUpload]:
        """The output's own, and then its sections."""
        ids = {name: output.upload} if output.upload else {}
        ids |= {self.piece(name, number): id for number, id in enumerate(output.sections)}
        return [MultipartUpload(self.out, *each) for each in ids.items()]

    def lease(self) -> Lease:
        return Lease(self.out.subfolder(self.path("leases")))

    def write_record(self, outputs: dict[str, DraftedOutput]) -> None:
        text = format_document(_WHAT, RECORD_VERSION, Record(outputs))
        self.out.write(self.path(RECORD), text.encode())

    def read_record(self) -> dict[str, DraftedOutput]:
        if (content := self.out.read(self.path(RECORD))) is None:
            return {}
        where = self.out.url_of(self.path(RECORD))
        return parse_document(content, where, _WHAT, RECORD_VERSION, Record).outputs

    @property
    def is_being_committed(self) -> bool:
        return self.id.encode() in (self.out.read(JOURNAL) or b"")

    def remove(self) -> None:
        """Unless a journal names it: then it may hold the only copy of an output."""
        if self.is_being_committed:
            return
        uploads = [u for each in self.read_record().items() for u in self.uploads(*each)]
        uploads += open_uploads(self.out.subfolder(self.path("")))
        self.out.for_each(MultipartUpload.abort, uploads)
        self.remove_files()

    def remove_files(self) -> None:
        """All that is left after its commit."""
        # From here on, a late writer removes its own files.
        self.out.remove(self.path(RECORD))
        self.out.subfolder(self.path("")).clear()


def draft_folders(out: RemoteFolder) -> list[DraftFolder]:
    ids = {name.partition("/")[0] for name in out.subfolder(DRAFTS).listing()}
    return [DraftFolder(out, id) for id in sorted(ids)]


@contextmanager
def removing_dead_drafts(out: RemoteFolder, names: tuple[str, ...]) -> Iterator[None]:
    """After a block that succeeds, remove the drafts whose runs gave no sign of life during it.

    So a long run waits for no lease to expire, and a kept draft stays until newer outputs exist.
    """
    leases = {draft: draft.lease() for draft in draft_folders(out)}
    for lease in leases.values():
        lease.watch()
    yield
    for draft, lease in leases.items():
        with suppress(TimeoutError, CumulonError):
            if not lease.has_changed:
                with lease.held(waits=False):
                    draft.remove()
    # A run that is killed as it starts, or a request that is sent twice, leaves an empty upload
    # that no record names. A run makes its draft before its uploads, hence the order here.
    with suppress(CumulonError):
        strays = [upload for upload in open_uploads(out) if _is_ours(upload.name, names)]
        if strays and not draft_folders(out):
            out.for_each(MultipartUpload.abort, [each for each in strays if not each.parts()])


def _is_ours(name: str, outputs: tuple[str, ...]) -> bool:
    return name in outputs or name.startswith(f"{DRAFTS}/")
