"""Sorts a template's jobs into cases, and keeps the sizes of their tasks for later searches."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Split
from cumulon.plans.time_model.job_form import job_forms
from cumulon.plans.time_model.task_sizes import Case, Groups, Read, TaskSizes
from cumulon.tiles.formats.reading.file_layout import FileLayout
from cumulon.tiles.grid import Tiling

USES_UNTIL_LOCAL = 3
KEPT_TABLES = 1024

Files = tuple[tuple[int, FileLayout], ...]
"""The streamed inputs, each with the layout of its file."""


class JobSizes(NamedTuple):
    sizes: TaskSizes
    case_of_job: list[int]


class JobCases:
    """It holds no reference to its template, so that both can be freed."""

    def __init__(self, template: Template, assumes_locality: bool) -> None:
        self._forms, self._outputs = job_forms(template), [job.output for job in template.jobs]
        self._matrices, inputs = len(template.matrices), len(template.inputs)
        self.reads = [[template.aliases.get(m, m) for m in job.reads] for job in template.jobs]
        """For each job, the stored matrices."""
        uses = Counter[int]()
        for job in template.jobs if assumes_locality else ():
            uses.update({matrix: job.runs for matrix in job.reads if matrix < inputs})
        self._plain_reads = [
            tuple(
                Read(1, uses[stored] >= USES_UNTIL_LOCAL, named >= inputs)
                for stored, named in zip(reads, job.reads, strict=True)
            )
            for job, reads in zip(template.jobs, self.reads, strict=True)
        ]
        self.any_parts = lru_cache(KEPT_TABLES)(self._any_parts)
        self.with_parts = lru_cache(KEPT_TABLES)(self._with_parts)
        self.with_splits = lru_cache(KEPT_TABLES)(self._with_splits)

    @classmethod
    def of(cls, template: Template, assumes_locality: bool) -> "JobCases":
        known = _KNOWN.setdefault(template, {})
        if assumes_locality not in known:
            known[assumes_locality] = cls(template, assumes_locality)
        return known[assumes_locality]

    def _any_parts(self, tiling: Tiling, files: Files) -> JobSizes:
        """All splits of each job, as if the matrices that it reads were whole."""
        groups = list(repeat((None, None, None), len(self._forms)))
        return self._sizes(tiling, files, [1] * self._matrices, groups)

    def _with_parts(self, tiling: Tiling, files: Files, parts: tuple[int, ...]) -> JobSizes:
        """The splits that give each matrix so many partial sums."""
        return self._sizes(tiling, files, parts, [(None, None, parts[m]) for m in self._outputs])

    def _with_splits(self, tiling: Tiling, files: Files, splits: tuple[Split, ...]) -> JobSizes:
        parts = [1] * self._matrices
        for matrix, split in zip(self._outputs, splits, strict=True):
            parts[matrix] = split.inner
        return self._sizes(tiling, files, parts, splits)

    def _sizes(
        self, tiling: Tiling, files: Files, parts: Sequence[int], groups: Sequence[Groups]
    ) -> JobSizes:
        file_of, cases, case_of_job = dict(files), dict[Case, int](), []
        unusual = file_of.keys() | {matrix for matrix, count in enumerate(parts) if count > 1}
        for form, wanted, matrices, reads in zip(
            self._forms, groups, self.reads, self._plain_reads, strict=True
        ):
            if not unusual.isdisjoint(matrices):
                reads = tuple(
                    Read(parts[matrix], read.is_local, read.is_made, file_of.get(matrix))
                    for matrix, read in zip(matrices, reads, strict=True)
                )
            case_of_job.append(cases.setdefault(Case(form, wanted, reads), len(cases)))
        return JobSizes(TaskSizes(list(cases), tiling), case_of_job)


_KNOWN: WeakKeyDictionary[Template, dict[bool, JobCases]] = WeakKeyDictionary()
