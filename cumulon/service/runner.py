"""Runs one job on its lease."""

import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from cumulon import running
from cumulon.service.intake import Intake
from cumulon.service.lease import Lease, Revoked
from cumulon.service.records import INTERRUPTED
from cumulon.service.tables import Job
from cumulon.tiles.errors import CumulonError

FLOPS_TOLERANCE = 0.1
WORKDIR_SECONDS = 600
"""A job that is expected to take longer keeps a work directory, and goes on from it."""


class Outcome(NamedTuple):
    state: str
    results: dict[str, Any]
    is_typical: bool = False


class Runner:
    def __init__(self, intake: Intake, folder: Path) -> None:
        self._intake, self._folder = intake, folder

    def run(self, job: Job, graph: dict[str, Any], lease: Lease, seconds: float) -> Outcome:
        workdir = self._folder / str(job.id)
        resumes = workdir.exists()
        try:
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

    def forget(self, job: int) -> None:
        shutil.rmtree(self._folder / str(job), ignore_errors=True)
