"""A job's outputs while it runs: what it may replace, and the record of what it wrote."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from cumulon.service.execution.admission import Admission
from cumulon.service.storage.output_claims import OutputFile
from cumulon.service.storage.output_versions import (
    current_version,
    drafted_version,
    uploaded_version,
)
from cumulon.service.storage.records import Records
from cumulon.service.storage.tables import Job
from cumulon.tiles.formats.writing.draft import Draft
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.outputs import local_outputs, remote_commit
from cumulon.tiles.outputs.commit import JOURNAL


class JobOutputs:
    def __init__(
        self, admission: Admission, records: Records, job: Job, names: Collection[str]
    ) -> None:
        self._admission, self._records, self._job, self._names = admission, records, job, names
        self._saved: list[str] = []

    def claim(self) -> list[OutputFile]:
        """Claims them again, since files and links may have changed after the submission."""
        self._records.claim_outputs(self._job, files := self._files())
        return files

    def before_commit(self, drafts: Mapping[str, Draft]) -> None:
        self._saved = [f"{self._job.out.rstrip('/')}/{name}" for name in drafts]
        versions = list(map(drafted_version, self._saved, drafts.values()))
        self.claim()
        self._records.add_versions(self._job.user_id, versions)

    def after_commit(self) -> None:
        self._records.add_versions(self._job.user_id, list(map(current_version, self._saved)))

    def finish_killed_commit(self) -> None:
        """Completes a commit that a crash interrupted, and records what it saved."""
        out, user = self._job.out, self._job.user_id
        if is_url(out):
            self._admission.allowed_paths.require(out)
            remote_commit.finish_killed_commit(RemoteFolder(out))
            for file, version, _ in self._files():
                is_unknown = version and not self._records.has_written(user, version)
                if is_unknown and self._records.has_written(user, uploaded_version(file)):
                    self._records.add_versions(user, [version])
        elif os.path.lexists(Path(out, JOURNAL)):
            with self._admission.confined(self.claim()):
                local_outputs.finish_killed_commit(Path(out))

    def _files(self) -> list[OutputFile]:
        return self._admission.output_files(self._names, self._job.out, self._job.format)
