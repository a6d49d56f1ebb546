"""Runs one job on its lease."""

import math
import os
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from cumulon.api import run as running
from cumulon.service.execution.intake import Intake
from cumulon.service.execution.lease import Lease, Revoked
from cumulon.service.storage.records import INTERRUPTED, Records
from cumulon.service.storage.tables import Job
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.io.files import writing
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.outputs.commit import JOURNAL
from cumulon.tiles.outputs.local_outputs import finish_killed_commit

FLOPS_TOLERANCE = 0.1
WORKDIR_SECONDS = 600
"""A job that is expected to take longer keeps a work directory, and goes on from it."""


class Outcome(NamedTuple):
    state: str
    results: dict[str, Any]
    is_typical: bool = False


class Runner:
    def __init__(self, intake: Intake, records: Records, folder: Path) -> None:
        self._intake, self._records, self._folder = intake, records, folder
        with writing(folder):
            folder.mkdir(0o700, exist_ok=True)

    def run(self, job: Job, graph: dict[str, Any], lease: Lease, seconds: float) -> Outcome:
        workdir = self._folder / str(job.id)
        resumes = workdir.exists()
        try:
            with self._confined(job, graph):
                stats = running.run(
                    program := self._intake.program(graph, job.out),
                    lease,
                    out=job.out,
                    format=job.format,
                    workdir=workdir if resumes or seconds > WORKDIR_SECONDS else None,
                    resume=resumes,
                ).stats
        except Revoked:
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
        """Other jobs that use its folder have no right to. What goes wrong, its run will report."""
        if not is_url(job.out) and os.path.lexists(Path(job.out, JOURNAL)):
            with (
                suppress(CumulonError, OSError),
                self._confined(job, self._records.graph_of(job.id)),
            ):
                finish_killed_commit(Path(job.out))

    def _confined(self, job: Job, graph: dict[str, Any]) -> AbstractContextManager[None]:
        """Links may have changed since the submission, so the outputs are claimed again."""
        places = self._intake.places(graph["outputs"], job.out, job.format)
        self._records.claim_outputs(job, places)
        return self._intake.confined(places)

    def forget(self, job: int) -> None:
        shutil.rmtree(self._folder / str(job), ignore_errors=True)
