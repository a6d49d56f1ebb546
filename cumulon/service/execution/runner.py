"""Runs one job on its lease."""

import math
import os
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from cumulon.api import run
from cumulon.service.execution.admission import Admission
from cumulon.service.execution.lease import Lease, LeaseRevoked
from cumulon.service.storage.records import INTERRUPTED, Records
from cumulon.service.storage.tables import Job
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.io.files import writing
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.outputs.commit import JOURNAL
from cumulon.tiles.outputs.local_outputs import finish_killed_commit

FLOPS_TOLERANCE = 0.1


class Outcome(NamedTuple):
    state: str
    results: dict[str, Any]
    is_typical: bool = False
    """Whether the duration model may learn from the run."""


class Runner:
    def __init__(
        self, admission: Admission, records: Records, folder: Path, seconds_without_workdir: float
    ) -> None:
        self._seconds_without_workdir = seconds_without_workdir
        self._admission, self._records, self._folder = admission, records, folder
        with writing(folder):
            folder.mkdir(0o700, exist_ok=True)

    def run(self, job: Job, graph: dict[str, Any], lease: Lease, seconds: float) -> Outcome:
        workdir = self._folder / str(job.id)
        resumes = workdir.exists()
        is_long = seconds > self._seconds_without_workdir
        try:
            with self._confined(job, graph):
                stats = run.run(
                    program := self._admission.program(graph, job.out),
                    lease,
                    out=job.out,
                    format=job.format,
                    workdir=workdir if resumes or is_long else None,
                    resume=resumes,
                ).stats
        except LeaseRevoked:
            return Outcome(INTERRUPTED, {})
        except Exception as error:
            return Outcome(
                "failed", {"error": str(error) if isinstance(error, CumulonError) else repr(error)}
            )
        is_typical = not (resumes or stats["hits"]) and len(lease.nodes) == lease.size.nodes
        # A loop that took other than its expected iterations says nothing of the nodes' speed.
        flops = stats["flops_on_primary"] + stats["flops_on_transient"]
        is_typical &= math.isclose(flops, program.template.flops, rel_tol=FLOPS_TOLERANCE)
        return Outcome("done", {key: stats[key] for key in ("outputs", "warnings")}, is_typical)

    def finish_killed_commit(self, job: Job) -> None:
        """Completes a commit of outputs that a crash interrupted. The job's run reports errors."""
        if not is_url(job.out) and os.path.lexists(Path(job.out, JOURNAL)):
            with (
                suppress(CumulonError, OSError),
                self._confined(job, self._records.graph_of(job.id)),
            ):
                finish_killed_commit(Path(job.out))

    def _confined(self, job: Job, graph: dict[str, Any]) -> AbstractContextManager[None]:
        """Links may have changed since the submission, so the outputs are claimed again."""
        output_files = self._admission.output_files(graph["outputs"], job.out, job.format)
        self._records.claim_outputs(job, output_files)
        return self._admission.confined(output_files)

    def forget(self, job: int) -> None:
        shutil.rmtree(self._folder / str(job), ignore_errors=True)
