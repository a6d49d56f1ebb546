"""An S3 multipart upload: a file to which any process adds parts, unseen until completed."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cumulon.tiles.errors import FileError, MissingFileError
from cumulon.tiles.io.remote_folder import TAG_KEY, RemoteFolder

MAX_PARTS = 10_000
MIN_PART_BYTES = 5 * 2**20
"""Only the last part may be smaller."""
MAX_PART_BYTES = 5 * 2**30
COMPLETE_TRIES = 3


@dataclass(frozen=True)
class MultipartUpload:
    """Parts are numbered from 0. S3 bills them until the upload is completed or aborted."""

    folder: RemoteFolder
    name: str
    id: str

    @classmethod
    def start(cls, folder: RemoteFolder, name: str, tag: str) -> "MultipartUpload":
        """The file will have this `tag`."""
        reply = folder.call_s3("create_multipart_upload", name, Metadata={TAG_KEY: tag})
        return cls(folder, name, reply["UploadId"])

    def write(self, number: int, content: bytes) -> None:
        self._call("upload_part", PartNumber=number + 1, Body=content)

    def copy(self, number: int, source: str, start: int, stop: int) -> None:
        """Make a part of a range of another file in the folder, without sending it again."""
        self._call(
            "upload_part_copy",
            PartNumber=number + 1,
            CopySource=self.folder.s3_address(source),
            CopySourceRange=f"bytes={start}-{stop - 1}",
        )

    def parts(self) -> list[dict[str, Any]]:
        """Those that have arrived whole. There are none once it is completed or aborted."""
        parts, page = [], {"IsTruncated": True, "NextPartNumberMarker": 0}
        with suppress(MissingFileError):
            while page["IsTruncated"]:
                page = self._call("list_parts", PartNumberMarker=page["NextPartNumberMarker"])
                parts += page.get("Parts", [])
            return [{key: part[key] for key in ("PartNumber", "ETag")} for part in parts]
        return []

    def complete(self, tag: str) -> None:
        for tries_left in reversed(range(COMPLETE_TRIES)):
            parts = self.parts()
            try:
                self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
                return
            except FileError:
                # A request that was sent twice finds the upload gone.
                if self.folder.tag_of(self.name) == tag:
                    return
                # A part that a late writer has sent again may have another ETag.
                if not tries_left or self.parts() == parts:
                    raise

    def abort(self) -> None:
        with suppress(MissingFileError):
            self._call("abort_multipart_upload")

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.folder.call_s3(method, self.name, UploadId=self.id, **arguments)


def open_uploads(folder: RemoteFolder) -> list[MultipartUpload]:
    """The first 1,000 below a folder. There are none where they may not be listed."""
    if folder.is_s3:
        with suppress(FileError):
            prefix = folder.s3_address("")["Key"]
            found = folder.call_s3("list_multipart_uploads", None, Prefix=prefix).get("Uploads", [])
            return [MultipartUpload(folder, u["Key"][len(prefix) :], u["UploadId"]) for u in found]
    return []
