"""Runs one job on its lease."""

import math
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cumulon.api import run
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.service.execution.admission import Admission
from cumulon.service.execution.job_outputs import JobOutputs
from cumulon.service.execution.lease import Lease, LeaseRevoked
from cumulon.service.storage.records import INTERRUPTED, Records
from cumulon.service.storage.tables import Job
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.io.files import writing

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

    def run(
        self,
        job: Job,
        graph: dict[str, Any],
        functions: Mapping[str, bytes],
        lease: Lease,
        seconds: float,
    ) -> Outcome:
        workdir = self._folder / str(job.id)
        resumes = workdir.exists()
        is_long = seconds > self._seconds_without_workdir
        outputs = JobOutputs(self._admission, self._records, job, graph["outputs"])
        save = SaveOptions(
            job.out,
            job.format,
            workdir=workdir if resumes or is_long else None,
            resume=resumes,
            observer=outputs,
        )
        try:
            with self._admission.confined(outputs.claim()):
                program = self._admission.program(graph, job.out, functions)
                stats = run.run_with(program, lease, RunOptions(save=save)).stats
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
        """The job's run reports any error."""
        names = self._records.graph_of(job.id)["outputs"]
        with suppress(CumulonError, OSError):
            JobOutputs(self._admission, self._records, job, names).finish_killed_commit()

    def forget(self, job: int) -> None:
        shutil.rmtree(self._folder / str(job), ignore_errors=True)
