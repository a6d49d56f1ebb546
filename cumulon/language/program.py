"""A program: named outputs."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Never

from cumulon.language.id_matrix import IdMatrix, as_output
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import LoadedIds, known
from cumulon.plans.ir.leaves import loaded_paths
from cumulon.plans.ir.thresholds import DEFAULT_THRESHOLDS
from cumulon.plans.lowering.template import Template
from cumulon.plans.lowering.template_cache import compile_cached
from cumulon.plans.plan import Plan
from cumulon.tiles.errors import BadTypeError, BadValueError


class Program:
    """The matrices to compute, by name.

    Parameters
    ----------
    rewrite : bool
        False keeps the arithmetic as it is written.
    **outputs : array_like
        The matrices. Each name must be an identifier, since it may become a file's name.

    Attributes
    ----------
    outputs : dict of str to Matrix
        The matrices, as they were when the program was made. For an `IdMatrix`, its positions.

    Examples
    --------
    >>> A = cm.ones((2, 2))
    >>> program = cm.Program(Y=A @ A, total=A.sum())
    >>> print(cm.run(program)["total"])
    4.0
    """

    _thresholds = DEFAULT_THRESHOLDS

    def __init__(self, /, *unnamed: Never, rewrite: bool = True, **outputs: Any) -> None:
        if unnamed:
            raise BadTypeError(f"{user_line()}: outputs need names, as in Program(Y=A @ B)")
        if not isinstance(rewrite, bool):
            raise BadTypeError(f"{user_line()}: rewrite is True or False, and not an output's name")
        if not outputs:
            raise BadValueError(f"{user_line()}: a program needs an output, as in Program(Y=A @ B)")
        for name in outputs:
            # Outputs become files of that name.
            if not name.isidentifier():
                raise BadValueError(f"{user_line()}: output name {name!r} is not an identifier")
        given = {name: as_output(value) for name, value in outputs.items()}
        self.outputs: dict[str, Matrix] = {name: m.frozen() for name, (m, _) in given.items()}
        self.value_ids = {name: ids for name, (_, ids) in given.items() if ids is not None}
        """For the outputs whose values are positions that stand for ids."""
        self.rewrite = rewrite

    @cached_property
    def template(self) -> Template:
        return self.compile()

    def compile(
        self, densities: Sequence[float | None] = (), as_version_1: bool = False
    ) -> Template:
        exprs = {name: matrix.node for name, matrix in self.outputs.items()}
        thresholds = self._thresholds.of_version_1() if as_version_1 else self._thresholds
        return compile_cached(exprs, self.rewrite, densities, thresholds)

    @property
    def given_outputs(self) -> dict[str, Any]:
        """The outputs as another `Program` would take them."""
        return self.outputs | {n: IdMatrix(self.outputs[n], c) for n, c in self.value_ids.items()}

    @property
    def loaded_paths(self) -> list[str]:
        """Of the inputs, and of the files that only give ids to an output."""
        axes = (known(labels) for matrix in self.outputs.values() for labels in matrix.labels)
        ids = [*self.value_ids.values(), *(labels.column for labels in axes if labels)]
        parts = (part for column in ids for part in column.walk())
        paths = loaded_paths([matrix.node for matrix in self.outputs.values()])
        paths += (part.loading.path for part in parts if isinstance(part, LoadedIds))
        return list(dict.fromkeys(paths))

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name}={matrix!r}" for name, matrix in self.given_outputs.items())
        return f"cumulon.Program({outputs})"

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import program_html

        return program_html(self.template)


def template_of(program: Program) -> Template:
    if not isinstance(program, Program):
        raise BadTypeError(
            f"expected a cumulon.Program, as in cm.Program(Y=A @ B), not {type(program).__name__}"
        )
    return program.template


def compile_for(
    program: Program, plan: Plan | None, stacklevel: int = 3
) -> tuple[Template, Plan | None]:
    """The jobs that a plan was made for, although today's densities may call for others. If they
    cannot be had, the plan is left out."""
    template = template_of(program)
    if plan is None or plan.has_jobs_of(template):
        return template, plan
    for as_version_1 in (False, True):
        if plan.has_jobs_of(as_planned := program.compile(plan.densities, as_version_1)):
            return as_planned, plan
        if as_planned.for_small_nodes and plan.has_jobs_of(small := as_planned.for_small_nodes()):
            return small, plan
    warnings.warn(
        "the program compiles to other jobs than when it was planned, as when a sparse input has "
        "become dense or cumulon is newer. It runs without the plan's tiles and syncs, and may "
        "cost more",
        RuntimeWarning,
        stacklevel=stacklevel,
    )
    return template, None
