"""Checks a submission and estimates its time, before the queue takes it."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Annotated, Any, NamedTuple

import msgspec

from cumulon.api import run
from cumulon.language.graph_json import from_graph
from cumulon.language.program import Program
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.storage import require_room
from cumulon.runtime.preparation import choose_layout
from cumulon.service.execution.allowed_paths import AllowedPaths
from cumulon.service.execution.cluster_sources import Source
from cumulon.service.scheduling.config import priority_named
from cumulon.service.scheduling.estimates import Estimate, estimate, widths_up_to
from cumulon.service.storage.output_claims import Place, find_places
from cumulon.tiles.errors import BadValueError, CumulonError

AT_ONCE = 2
"""Compiling holds the interpreter, which the running jobs' coordinators need too."""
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


class Checked(NamedTuple):
    priority: str
    estimates: dict[str, Estimate]
    overtime_ratio: float
    places: list[Place]


class Intake:
    def __init__(self, allowance: AllowedPaths, source: Source, max_nodes: int) -> None:
        self._allowance, self._source, self._widths = allowance, source, widths_up_to(max_nodes)
        self._turns = threading.Semaphore(AT_ONCE)

    def program(self, graph: dict[str, Any], out: str) -> Program:
        """Checked again at each start, since links and the operator's rules can change."""
        self._allowance.require(out)
        return from_graph(graph, self._allowance.load)

    def places(self, names: Iterable[str], out: str, format: str | None) -> list[Place]:
        """What its outputs would replace. A link is written through, so it must stay inside."""
        format = (format or "npy").lower().lstrip(".")
        formats = ("npy", "npz") if format in ("npy", "npz") else (format,)
        files = [f"{out.rstrip('/')}/{name}.{each}" for name in names for each in formats]
        for file in files:
            self._allowance.require(file)
        return find_places(files)

    def confined(self, places: list[Place]) -> AbstractContextManager[None]:
        """Inside it, a program reads only in the allowed folders and replaces only `places`."""
        return self._allowance.confinement(place.file for place in places).applied()

    def check(self, submission: Submission) -> Checked:
        priority, machine = priority_named(submission.priority), self._source.machine
        with self._turns, self.confined([]):
            try:
                program = self.program(submission.graph, submission.out)
                places = self.places(program.outputs, submission.out, submission.format)
                run.check_places(program, submission.out, submission.format, None, False)
                alone = choose_layout(program.template, machine, ClusterSize(1, 0), None, None)
                require_room(alone.layout, self._source.store_bytes)
                found = {
                    str(width): estimate(program.template, machine, width) for width in self._widths
                }
            except CumulonError:
                raise
            except Exception as error:
                # The compiler trusts a graph further than it can be checked node by node.
                raise BadValueError(
                    f"the graph is malformed, and does not compile: {error!r}"
                ) from None
        estimates = {width: parts for width, (parts, _) in found.items()}
        return Checked(priority, estimates, found["1"][1], places)
