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
from cumulon.plans.ir.leaves import Generated, Input
from cumulon.plans.lowering.checks import require_closed_loops
from cumulon.plans.lowering.estimates import Estimates
from cumulon.plans.lowering.fusion import stored_nodes
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Read, Step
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
from cumulon.plans.rewrites import rewrite as rewrite_graph
from cumulon.plans.rewrites.ordering import expand_powers


class _View(NamedTuple):
    node: Expression
    transposed: bool
    dtype: np.dtype[Any]
    """What its values are wanted in."""


def compile_graph(
    outputs: Mapping[str, Expression], rewrite: bool = True, densities: Sequence[float | None] = ()
) -> Template:
    """With `densities`, sparse inputs are compiled for as if they had those, as a plan did."""
    written = list(outputs.values())
    require_closed_loops(written)
    fingerprint = _hash([outline(written), rewrite])
    if densities:
        written = _assuming(written, densities)
    roots, rewrites = rewrite_graph(written) if rewrite else (expand_powers(written), ())
    nodes, stored, estimates = all_expressions(roots), stored_nodes(roots), Estimates(roots)

    inputs = {node: node.op for node in nodes if isinstance(node.op, Input)}
    states = [node for node in nodes if isinstance(node.op, Variable | LoopResult)]
    precision = Precision(roots)
    script = _Script(nodes, stored - {*inputs, *states}, estimates, precision)
    computed = list(script.computed(()))
    numbers = {node: number for number, node in enumerate([*inputs, *computed, *states])}

    names = {node: f"T{number}" for number, node in enumerate(computed, 1)}
    names |= {node: f"S{number}" for number, node in enumerate(states, 1)}
    names |= dict(zip(roots, outputs, strict=True))
    names |= {node: op.name or f"input{numbers[node] + 1}" for node, op in inputs.items()}
    _make_distinct(names)
    # An output that is kept wider for other jobs is rounded as it is delivered.
    dtypes = {n: precision.kept_in(n) for n in numbers} | {root: root.dtype for root in roots}
    return Template(
        matrices=tuple(
            StoredMatrix(names[n], n.shape, dtypes[n], estimates.density(n), n.origin, n.runs)
            for n in numbers
        ),
        inputs=tuple(inputs.values()),
        script=script.instructions(numbers),
        outputs={name: numbers[root] for name, root in zip(outputs, roots, strict=True)},
        fingerprint=fingerprint,
        densities=tuple(node.density for node in _inputs(written)),
        structure=_hash([outline(roots), [node in stored for node in nodes]]),
        rewrites=tuple(rewrites),
        sketches=tuple(estimates.sketches.values()),
    )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _inputs(roots: Sequence[Expression]) -> list[Expression]:
    return [node for node in all_expressions(roots) if isinstance(node.op, Input)]


def _assuming(roots: Sequence[Expression], densities: Sequence[float | None]) -> list[Expression]:
    assumed = dict(zip(_inputs(roots), densities, strict=False))

    def assume(old: Expression, node: Expression) -> Expression:
        if not (isinstance(node.op, Input) and node.is_sparse and old in assumed):
            return node
        density = 1.0 if assumed[old] is None else assumed[old]
        return dataclasses.replace(node, op=dataclasses.replace(node.op, assumed_density=density))

    return transform(roots, assume)


def _make_distinct(names: dict[Expression, str]) -> None:
    seen: Counter[str] = Counter()
    for node, name in names.items():
        seen[name] += 1
        if seen[name] > 1:
            names[node] = f"{name}#{seen[name]}"


class _Script:
    """Puts each job inside exactly the loops whose state it depends on."""

    def __init__(
        self,
        nodes: list[Expression],
        computed: set[Expression],
        estimates: Estimates,
        precision: Precision,
    ) -> None:
        self._estimates, self._precision = estimates, precision
        self._members: defaultdict[Scope, list[Expression]] = defaultdict(list)
        self._results: defaultdict[Expression, dict[int, Expression]] = defaultdict(dict)
        self._script: list[Instruction] = []
        self._jobs = 0
        for node in nodes:
            if node in computed or isinstance(node.op, Loop):
                self._members[node.scope].append(node)
            elif isinstance(node.op, LoopResult):
                self._results[node.inputs[0]][node.op.slot] = node

    def computed(self, scope: Scope) -> Iterator[Expression]:
        for node in self._members[scope]:
            yield from self.computed(node.op.loops) if isinstance(node.op, Loop) else [node]

    def instructions(self, numbers: Mapping[Expression, int]) -> tuple[Instruction, ...]:
        self._write((), numbers)
        return tuple(self._script)

    def _write(self, scope: Scope, numbers: Mapping[Expression, int]) -> None:
        for node in self._members[scope]:
            if isinstance(op := node.op, Loop):
                variables, initial, following, verdicts = (
                    tuple(numbers[operand] for operand in group) for group in op.operands(node)
                )
                block = LoopBlock(
                    variables,
                    initial,
                    following,
                    verdicts[0] if verdicts else None,
                    {slot: numbers[result] for slot, result in self._results[node].items()},
                    op.max_iter,
                    op.loops[-1].expected_iter,
                    node.origin,
                    op.warning if isinstance(op, Tally) else None,
                )
                self._script.append(LoopStart(block))
                start = len(self._script)
                self._write(op.loops, numbers)
                self._script.append(LoopEnd(block, start))
            else:
                self._jobs += 1
                finish = _JobBuilder(node, numbers, self._estimates, self._precision).finish()
                self._script.append(Job(self._jobs, numbers[node], finish, node.runs))


class _JobBuilder:
    """Writes down everything between one stored node and the stored nodes below it."""

    def __init__(
        self,
        root: Expression,
        numbers: Mapping[Expression, int],
        estimates: Estimates,
        precision: Precision,
    ) -> None:
        self._root, self._numbers = root, numbers
        self._estimates, self._precision = estimates, precision

    def finish(self) -> Pipeline:
        return self._pipeline(self._view(self._root, False, self._precision.kept_in(self._root)))

    def _pipeline(self, last: _View) -> Pipeline:
        views = post_order([last], self._operands)
        positions = {view: position for position, view in enumerate(views)}
        steps = []
        for view in views:
            node, transposed, dtype = view
            operands = tuple(positions[operand] for operand in self._operands(view))
            shape = (node.shape[1], node.shape[0]) if transposed else node.shape
            is_cast = dtype != self._own_dtype(node)
            op, flips = (Cast(dtype.name), False) if is_cast else self._op(node, transposed)
            zero_sets: ZeroSets = ()
            if isinstance(op, TileWise) and node.is_sparse:
                zero_sets = op.zero_sets([node] if is_cast else node.inputs)
            density = self._estimates.density(node)
            steps.append(Step(op, operands, shape, dtype, density, flips, node.origin, zero_sets))
        return Pipeline(tuple(steps))

    def _is_read(self, node: Expression) -> bool:
        return node in self._numbers and node != self._root

    def _own_dtype(self, node: Expression) -> np.dtype[Any]:
        precision = self._precision
        return precision.kept_in(node) if self._is_read(node) else precision.made_in(node)

    def _view(self, node: Expression, transposed: bool, dtype: np.dtype[Any]) -> _View:
        while isinstance(node.op, Transpose) and not self._is_read(node):
            node, transposed = node.inputs[0], not transposed
        return _View(node, transposed, dtype)

    def _inputs(self, node: Expression, transposed: bool) -> list[_View]:
        return [self._view(o, transposed, self._precision.read_in(o, node)) for o in node.inputs]

    def _operands(self, view: _View) -> list[_View]:
        node, transposed, dtype = view
        if dtype != (own := self._own_dtype(node)):
            return [_View(node, transposed, own)]
        if self._is_read(node) or not isinstance(node.op, TileWise):
            return []
        return self._inputs(node, transposed)

    def _op(
        self, node: Expression, transposed: bool
    ) -> tuple[Read | Gathered | Generated | TileWise, bool]:
        """The step's operation, and whether its tiles are still to be transposed."""
        if self._is_read(node):
            return Read(self._numbers[node]), transposed
        # Fusion bounds how deeply gathers nest, and so this recursion.
        if isinstance(node.op, Gather):
            swaps = transposed and is_free_product(node)
            operands = map(self._pipeline, self._inputs(node, swaps)[:: -1 if swaps else 1])
            return Gathered(node.op, tuple(operands)), transposed and not swaps
        if isinstance(node.op, Cast):
            return Cast(self._own_dtype(node).name), False
        assert isinstance(node.op, Generated | TileWise)
        return node.op, transposed and isinstance(node.op, Generated)
