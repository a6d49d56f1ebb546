"""Compiles an expression graph to a plan template."""

import dataclasses
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import (
    Expression,
    Scope,
    all_expressions,
    outline,
    post_order,
    transform,
)
from cumulon.plans.ir.leaves import Eye, Generated, Input
from cumulon.plans.ir.thresholds import DEFAULT_THRESHOLDS, Thresholds
from cumulon.plans.lowering.estimates import Estimates
from cumulon.plans.lowering.fusion import stored_expressions
from cumulon.plans.lowering.infinities import infinity_policies
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Read, Step
from cumulon.plans.lowering.parts import with_parts
from cumulon.plans.lowering.precision import Precision
from cumulon.plans.lowering.template import (
    Instruction,
    LoopBlock,
    LoopEnd,
    LoopStart,
    StoredMatrix,
    Template,
)
from cumulon.plans.operators.gather import Gather
from cumulon.plans.operators.loops import Loop, LoopResult, Tally, Variable
from cumulon.plans.operators.products import is_free_product
from cumulon.plans.operators.tilewise import Cast, TileWise, Transpose, ZeroSets
from cumulon.plans.rewrites import expand
from cumulon.plans.rewrites import rewrite as rewrite_graph
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.kernels.elementwise import OnInfinity


class _Analyses(NamedTuple):
    """What is known of the whole graph, and shapes the steps of each job."""

    estimates: Estimates
    precision: Precision
    on_infinity: Mapping[Expression, OnInfinity]


class _View(NamedTuple):
    expr: Expression
    transposed: bool
    dtype: np.dtype[Any]
    """What its values are wanted in."""


def compile_graph(
    outputs: Mapping[str, Expression],
    rewrite: bool,
    densities: Sequence[float | None],
    thresholds: Thresholds = DEFAULT_THRESHOLDS,
) -> Template:
    """Rewrite the graph and fuse it into jobs. `densities` replaces the sparse inputs' own, which
    gives the jobs that a stored plan was made for."""
    written = list(outputs.values())
    _require_closed_loops(written)
    fingerprint = _hash([outline(written), rewrite])
    if densities:
        written = _with_densities(written, densities)
    roots, rewrites = (rewrite_graph if rewrite else expand)(written, thresholds)
    exprs, estimates = all_expressions(roots), Estimates(roots)
    stored = stored_expressions(roots, thresholds)

    inputs = {expr: expr.op for expr in exprs if isinstance(expr.op, Input)}
    states = [expr for expr in exprs if isinstance(expr.op, Variable | LoopResult)]
    precision = Precision(roots)
    analyses = _Analyses(estimates, precision, infinity_policies(roots))
    script = _ScriptBuilder(exprs, stored - {*inputs, *states}, analyses)
    computed = list(script.computed(()))
    numbers = {expr: number for number, expr in enumerate([*inputs, *computed, *states])}

    names = {expr: f"T{number}" for number, expr in enumerate(computed, 1)}
    names |= {expr: f"S{number}" for number, expr in enumerate(states, 1)}
    names |= dict(zip(roots, outputs, strict=True))
    names |= {expr: op.shown_name or f"input{numbers[expr] + 1}" for expr, op in inputs.items()}
    _make_distinct(names)
    # An output that is kept wider for other jobs is rounded as it is delivered.
    dtypes = {n: precision.kept_in(n) for n in numbers} | {root: root.dtype for root in roots}
    template = Template(
        matrices=tuple(
            StoredMatrix(names[n], n.shape, dtypes[n], estimates.density(n), n.origin, n.runs)
            for n in numbers
        ),
        inputs=tuple(inputs.values()),
        script=script.instructions(numbers),
        outputs={name: numbers[root] for name, root in zip(outputs, roots, strict=True)},
        fingerprint=fingerprint,
        densities=tuple(expr.density for expr in _inputs(written)),
        structure=_hash([outline(roots), [expr in stored for expr in exprs]]),
        rewrites=tuple(rewrites),
        sketches=tuple(estimates.sketches.values()),
    )
    return with_parts(template)


def _require_closed_loops(roots: Sequence[Expression]) -> None:
    """A matrix made inside a loop's step has no value outside it."""
    uses = [((), root) for root in roots] + [
        (expr.op.loops if isinstance(expr.op, Loop) else expr.scope, operand)
        for expr in all_expressions(roots)
        for operand in expr.inputs
    ]
    for scope, operand in uses:
        if operand.scope != scope[: len(operand.scope)]:
            raise BadValueError(
                f"{operand.origin}: this matrix depends on the state of cm.iterate, so it has a "
                "value only inside the step. Return it as part of the state"
            )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _inputs(roots: Sequence[Expression]) -> list[Expression]:
    return [expr for expr in all_expressions(roots) if isinstance(expr.op, Input)]


def _with_densities(
    roots: Sequence[Expression], densities: Sequence[float | None]
) -> list[Expression]:
    assumed = dict(zip(_inputs(roots), densities, strict=False))

    def assume(old: Expression, expr: Expression) -> Expression:
        if not (isinstance(expr.op, Input) and expr.is_sparse and old in assumed):
            return expr
        density = 1.0 if assumed[old] is None else assumed[old]
        return dataclasses.replace(expr, op=dataclasses.replace(expr.op, assumed_density=density))

    return transform(roots, assume)


def _make_distinct(names: dict[Expression, str]) -> None:
    seen: Counter[str] = Counter()
    for expr, name in names.items():
        seen[name] += 1
        if seen[name] > 1:
            names[expr] = f"{name}#{seen[name]}"


class _ScriptBuilder:
    """Puts each job inside exactly the loops whose state it depends on."""

    def __init__(
        self, exprs: list[Expression], computed: set[Expression], analyses: _Analyses
    ) -> None:
        self._analyses = analyses
        self._members: defaultdict[Scope, list[Expression]] = defaultdict(list)
        self._results: defaultdict[Expression, dict[int, Expression]] = defaultdict(dict)
        self._script: list[Instruction] = []
        self._jobs = 0
        for expr in exprs:
            if expr in computed or isinstance(expr.op, Loop):
                self._members[expr.scope].append(expr)
            elif isinstance(expr.op, LoopResult):
                self._results[expr.inputs[0]][expr.op.slot] = expr

    def computed(self, scope: Scope) -> Iterator[Expression]:
        for expr in self._members[scope]:
            yield from self.computed(expr.op.loops) if isinstance(expr.op, Loop) else [expr]

    def instructions(self, numbers: Mapping[Expression, int]) -> tuple[Instruction, ...]:
        self._write((), numbers)
        return tuple(self._script)

    def _write(self, scope: Scope, numbers: Mapping[Expression, int]) -> None:
        for expr in self._members[scope]:
            if isinstance(op := expr.op, Loop):
                variables, initial, following, verdicts = (
                    tuple(numbers[operand] for operand in group) for group in op.operands(expr)
                )
                block = LoopBlock(
                    variables,
                    initial,
                    following,
                    verdicts[0] if verdicts else None,
                    {slot: numbers[result] for slot, result in self._results[expr].items()},
                    op.max_iter,
                    op.loops[-1].expected_iter,
                    op.deadline_iter or op.max_iter,
                    expr.origin,
                    op.warning if isinstance(op, Tally) else None,
                )
                self._script.append(LoopStart(block))
                start = len(self._script)
                self._write(op.loops, numbers)
                self._script.append(LoopEnd(block, start))
            else:
                self._jobs += 1
                finish = _JobBuilder(expr, numbers, self._analyses).finish()
                self._script.append(Job(self._jobs, numbers[expr], finish, expr.runs))


class _JobBuilder:
    """Builds one job: the steps between a stored expression and the stored ones that it reads."""

    def __init__(
        self, root: Expression, numbers: Mapping[Expression, int], analyses: _Analyses
    ) -> None:
        self._root, self._numbers = root, numbers
        self._estimates, self._precision, self._on_infinity = analyses

    def finish(self) -> Pipeline:
        return self._pipeline(self._view(self._root, False, self._precision.kept_in(self._root)))

    def _pipeline(self, last: _View) -> Pipeline:
        views = post_order([last], self._operands)
        positions = {view: position for position, view in enumerate(views)}
        steps = []
        for view in views:
            expr, transposed, dtype = view
            operands = tuple(positions[operand] for operand in self._operands(view))
            shape = (expr.shape[1], expr.shape[0]) if transposed else expr.shape
            is_cast = dtype != self._own_dtype(expr)
            op, flips = (Cast(dtype.name), False) if is_cast else self._op(expr, transposed)
            zero_sets: ZeroSets = ()
            if isinstance(op, TileWise) and expr.is_sparse:
                zero_sets = op.zero_sets([expr] if is_cast else expr.inputs)
            density = self._estimates.density(expr)
            policy = self._on_infinity.get(expr) if isinstance(op, TileWise | Gathered) else None
            steps.append(
                Step(
                    op, operands, shape, dtype, density, flips, str(expr.origin), zero_sets, policy
                )
            )
        return Pipeline(tuple(steps))

    def _is_read(self, expr: Expression) -> bool:
        return expr in self._numbers and expr != self._root

    def _own_dtype(self, expr: Expression) -> np.dtype[Any]:
        precision = self._precision
        return precision.kept_in(expr) if self._is_read(expr) else precision.made_in(expr)

    def _view(self, expr: Expression, transposed: bool, dtype: np.dtype[Any]) -> _View:
        while isinstance(expr.op, Transpose) and not self._is_read(expr):
            expr, transposed = expr.inputs[0], not transposed
        return _View(expr, transposed, dtype)

    def _inputs(self, expr: Expression, transposed: bool) -> list[_View]:
        return [self._view(o, transposed, self._precision.read_in(o, expr)) for o in expr.inputs]

    def _operands(self, view: _View) -> list[_View]:
        expr, transposed, dtype = view
        if dtype != (own := self._own_dtype(expr)):
            return [_View(expr, transposed, own)]
        if self._is_read(expr) or not isinstance(expr.op, TileWise):
            return []
        return self._inputs(expr, transposed)

    def _op(
        self, expr: Expression, transposed: bool
    ) -> tuple[Read | Gathered | Generated | TileWise, bool]:
        """The step's operation, and whether its tiles are still to be transposed."""
        if self._is_read(expr):
            return Read(self._numbers[expr]), transposed
        # Fusion bounds how deeply gathers nest, and so this recursion.
        if isinstance(expr.op, Gather):
            swaps = transposed and is_free_product(expr)
            operands = map(self._pipeline, self._inputs(expr, swaps)[:: -1 if swaps else 1])
            return Gathered(expr.op, tuple(operands)), transposed and not swaps
        if isinstance(expr.op, Cast):
            return Cast(self._own_dtype(expr).name), False
        if isinstance(expr.op, Eye) and transposed:
            # A transposed tile would make the steps that use it cross the cache's lines.
            return dataclasses.replace(expr.op, diagonal=-expr.op.diagonal), False
        assert isinstance(expr.op, Generated | TileWise)
        return expr.op, transposed and isinstance(expr.op, Generated)
