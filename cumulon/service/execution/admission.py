"""Admission control: checks a submission and estimates its time, before the queue takes it."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Annotated, Any, NamedTuple

import msgspec

from cumulon.api import run
from cumulon.language.graph_functions import by_checksum
from cumulon.language.graph_json import from_graph
from cumulon.language.program import Program
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.storage import require_room
from cumulon.runtime.options import SaveOptions
from cumulon.runtime.preparation import choose_layout
from cumulon.service.client import PYTHON_VERSION
from cumulon.service.execution.allowed_paths import AllowedPaths
from cumulon.service.execution.providers import ClusterProvider
from cumulon.service.scheduling.config import parse_priority
from cumulon.service.scheduling.estimates import Estimate, estimate, node_counts_up_to
from cumulon.service.storage.output_claims import OutputFile, inspect_outputs
from cumulon.tiles.errors import BadValueError, CumulonError
from cumulon.tiles.io.confinement import Forbidden

MAX_CONCURRENT_CHECKS = 2
"""Compiling holds the GIL, which the running jobs' coordinators need too."""
_Text = Annotated[
    str, msgspec.Meta(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*\Z")
]


class Submission(msgspec.Struct, forbid_unknown_fields=True):
    key: _Text
    name: _Text
    graph: dict[str, Any]
    out: Annotated[str, msgspec.Meta(max_length=2000)]
    format: _Text | None = None
    priority: str | int = "normal"
    deadline_seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    functions: list[bytes] = []
    python: _Text | None = None


class AdmittedJob(NamedTuple):
    priority: str
    estimates: dict[str, Estimate]
    overtime_ratio: float
    output_files: list[OutputFile]
    functions: dict[str, bytes]


class Admission:
    def __init__(
        self,
        allowed_paths: AllowedPaths,
        provider: ClusterProvider,
        max_nodes: int,
        allows_code: bool,
    ) -> None:
        self._allows_code = allows_code
        self.allowed_paths, self._provider = allowed_paths, provider
        self._node_counts = node_counts_up_to(max_nodes)
        self._check_slots = threading.Semaphore(MAX_CONCURRENT_CHECKS)

    def program(self, graph: dict[str, Any], out: str, functions: Mapping[str, bytes]) -> Program:
        """Paths are checked again at each start, since links and the allowed folders can change."""
        self.allowed_paths.require(out)
        return from_graph(graph, self.allowed_paths.load, functions)

    def output_files(self, names: Iterable[str], out: str, format: str | None) -> list[OutputFile]:
        """The files that a job would replace. Links are followed, and must stay allowed too."""
        format = (format or "npy").lower().lstrip(".")
        formats = ("npy", "npz") if format in ("npy", "npz") else (format,)
        files = [f"{out.rstrip('/')}/{name}.{each}" for name in names for each in formats]
        for file in files:
            self.allowed_paths.require(file)
        return inspect_outputs(files)

    def confined(self, output_files: list[OutputFile]) -> AbstractContextManager[None]:
        """Confines a program to reading the allowed folders and replacing `output_files`."""
        return self.allowed_paths.confinement(output.file for output in output_files).applied()

    def check(self, submission: Submission) -> AdmittedJob:
        priority, machine = parse_priority(submission.priority), self._provider.machine
        functions = self._functions(submission)
        with self._check_slots, self.confined([]):
            try:
                program = self.program(submission.graph, submission.out, functions)
                output_files = self.output_files(program.outputs, submission.out, submission.format)
                run.check_data_and_folders(program, SaveOptions(submission.out, submission.format))
                alone = choose_layout(program.template, machine, ClusterSize(1, 0), None, None)
                require_room(alone.layout, self._provider.store_bytes)
                found = {n: estimate(program.template, machine, n) for n in self._node_counts}
            except CumulonError:
                raise
            except Exception as error:
                # Checking each expression does not catch everything that the compiler assumes.
                raise BadValueError(
                    f"the graph is malformed, and does not compile: {error!r}"
                ) from None
        estimates = {str(n): parts for n, (parts, _) in found.items()}
        return AdmittedJob(priority, estimates, found[1][1], output_files, functions)

    def _functions(self, submission: Submission) -> dict[str, bytes]:
        if submission.functions and not self._allows_code:
            raise Forbidden(
                "this queue runs none of its users' code, so it takes no cm.map_blocks. Write that "
                "step with cumulon's own functions, use `cumulon run`, or ask the queue's owner to "
                "serve it with --allow-code"
            )
        if submission.functions and submission.python != PYTHON_VERSION:
            raise BadValueError(
                f"the function of map_blocks comes from Python {submission.python}, and the "
                f"queue's nodes have {PYTHON_VERSION}. Submit the job with that version"
            )
        return by_checksum(submission.functions)
