"""The manifest of a work directory: which run it holds, and the plan that the run began with."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.ir.leaves import Input
from cumulon.plans.lowering.template import Template
from cumulon.plans.plan import Plan
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.io.files import format_document, parse_document
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import InputSource

FORMAT_VERSION = 2
DOCUMENT_KIND = "work directory"
_V1_OPTIONS = (
    *("columns", "header", "delimiter", "decimal", "thousands", "skip_rows", "keep_empty_rows"),
    *("encoding", "relabel", "duplicates", "zero_based", "n_features", "array"),
)
_V1_MAX_SPARSE_FILE_BYTES = 2**30
_V1_FILE_FACTS = ("size", "mtime", "ETag", "etag", "generation")


class RunIdentity(NamedTuple):
    """What a run computes. Only a run of the same identity may resume it."""

    template: Template
    outputs: Sequence[Expression]

    def program_hash(self) -> str:
        """Of the operations, with their constants and seeds."""
        recipes = (each.op.recipe() for each in all_expressions(self.outputs))
        return hashlib.sha256(repr([self.template.fingerprint, *recipes]).encode()).hexdigest()[:32]

    def sources(self) -> list[InputSource]:
        operators = (each.op for each in all_expressions(self.outputs))
        return [op.source for op in operators if isinstance(op, Input) and op.source]

    def inputs(self) -> tuple[str, ...]:
        return tuple(source.identity() for source in self.sources())


@dataclass(frozen=True)
class Manifest:
    program: str
    inputs: tuple[str, ...]
    """A hash or a version tag of each."""
    plan: Plan
    """Fixes the arithmetic, whatever cluster resumes the run."""
    run: str | None = None
    """A random name, which the run keeps when it is resumed. Version 1 had none."""

    def as_bytes(self) -> bytes:
        return format_document(DOCUMENT_KIND, FORMAT_VERSION, self).encode()

    def continued_by(self, plan: Plan | None) -> Plan:
        """The earlier run's tiles and syncs, with what a plan knows of machines and markets."""
        if plan is None or plan.fingerprint != self.plan.fingerprint:
            return self.plan
        kept = "splits", "cuts", "syncs", "sync_every", "densities", "structure"
        return replace(plan, **{name: getattr(self.plan, name) for name in kept})


def matching_manifest(text: bytes, workdir: str, identity: RunIdentity) -> Manifest:
    """Parse a manifest of any version, and refuse it unless it is of this program and data."""
    version = FORMAT_VERSION
    with suppress(ValueError, TypeError, LookupError):
        version = 1 if json.loads(text)["version"] == 1 else FORMAT_VERSION
    manifest = parse_document(text, workdir, DOCUMENT_KIND, version, Manifest)
    if manifest.program != identity.program_hash():
        raise BadValueError(
            f"the work directory {workdir} belongs to another program ({manifest.plan.program}). "
            "Constants and seeds count too, so a random matrix needs a seed"
        )
    inputs = identity.inputs()
    comparable = tuple(map(_v1_identity, identity.sources())) if version == 1 else inputs
    for number, (then, now) in enumerate(zip(manifest.inputs, comparable, strict=False), 1):
        if then != now:
            raise BadValueError(
                f"the work directory {workdir} was made with other data in input {number}"
            )
    return replace(manifest, inputs=inputs)


def _v1_identity(source: InputSource) -> str:
    """Version 1 knew a file by the options of `cm.load`, and by its size and time or tag."""
    if isinstance(source, EntrySource) and source.stored_bytes <= _V1_MAX_SPARSE_FILE_BYTES:
        # It knew a sparse file by its matrix, which the driver held.
        return source.in_memory().identity()
    if not isinstance(source, WatchedSource):
        return source.identity()
    options = ", ".join(f"{name}={source.options.get(name)!r}" for name in _V1_OPTIONS)
    facts = f"Options({options})", tuple(map(_v1_stamp, source.files))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _v1_stamp(file: Location) -> str:
    if file.is_folder and not file.is_local:
        return ""
    return repr([[str(info.get(k)) for k in _V1_FILE_FACTS] for info in file.details().values()])
