"""Sorts a template's jobs into cases, and keeps the sizes of their tasks for later searches."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import repeat
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cumulon.plans.lowering.jobs import INNER
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Split
from cumulon.plans.time_model.job_form import job_forms
from cumulon.plans.time_model.part_reads import PartReads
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
        shares = PartReads(template).shares
        self._plain_reads = [
            [
                Read(
                    1, uses[stored] >= USES_UNTIL_LOCAL, named >= inputs, None, *shares(job, named)
                )
                for stored, named in zip(reads, job.reads, strict=True)
            ]
            for job, reads in zip(template.jobs, self.reads, strict=True)
        ]
        self._readers = defaultdict[int, list[int]](list)
        for at, reads in enumerate(self.reads):
            for matrix in reads:
                self._readers[matrix].append(at)
        self._case, self._shared_case = cache(self._case_of), cache(Case)
        self.fewest_parts = lru_cache(KEPT_TABLES)(self._fewest_parts)
        self.any_parts = lru_cache(KEPT_TABLES)(self._any_parts)
        self.with_parts = lru_cache(KEPT_TABLES)(self._with_parts)
        self.with_splits = lru_cache(KEPT_TABLES)(self._with_splits)

    @classmethod
    def of(cls, template: Template, assumes_locality: bool) -> "JobCases":
        known = _KNOWN.setdefault(template, {})
        if assumes_locality not in known:
            known[assumes_locality] = cls(template, assumes_locality)
        return known[assumes_locality]

    def _fewest_parts(self, tiling: Tiling) -> tuple[int, ...]:
        parts = [1] * self._matrices
        for matrix, form in zip(self._outputs, self._forms, strict=True):
            if fixed := form.fixed[INNER]:
                parts[matrix] = min(fixed, tiling.count(form.inner))
        return tuple(parts)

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
        summed: list[tuple[int, ...] | None] = [None] * len(self._forms)
        for matrix in [matrix for matrix, count in enumerate(parts) if count > 1]:
            for job in self._readers[matrix]:
                summed[job] = tuple([parts[each] for each in self.reads[job]])
        jobs = list(map(self._case, range(len(summed)), groups, summed, repeat(files)))
        places = {case: place for place, case in enumerate(dict.fromkeys(jobs))}
        return JobSizes(TaskSizes(list(places), tiling), [places[case] for case in jobs])

    def _case_of(
        self, job: int, groups: Groups, parts: tuple[int, ...] | None, files: Files
    ) -> Case:
        """Without `parts`, all that the job reads is whole."""
        file_of, plain = dict(files), self._plain_reads[job]
        reads = (
            Read(parts[at] if parts else 1, *read[1:3], file_of.get(matrix), *read[4:])
            for at, (matrix, read) in enumerate(zip(self.reads[job], plain, strict=True))
        )
        return self._shared_case(self._forms[job], groups, tuple(reads))


_KNOWN: WeakKeyDictionary[Template, dict[bool, JobCases]] = WeakKeyDictionary()
