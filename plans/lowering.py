"""Compiles an expression graph to a plan template."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping

from cumulon.plans.fusion import stored_nodes
from cumulon.plans.graph import Node, all_nodes, outline, post_order
from cumulon.plans.jobs import Job, Pipeline, Product, ProductResult, Read, Step
from cumulon.plans.leaves import Generated, Input
from cumulon.plans.operators import MatMul, TileWise, Transpose
from cumulon.plans.ordering import integer_product_warnings, order_products
from cumulon.plans.template import StoredMatrix, Template

_View = tuple[Node, bool]
"""A node, and whether it is seen transposed."""


def compile_graph(outputs: Mapping[str, Node], rewrite: bool = True) -> Template:
    written = list(outputs.values())
    roots, rewrites = order_products(written, rewrite)
    nodes = all_nodes(roots)
    stored = stored_nodes(roots)
    inputs = {node: node.op for node in nodes if isinstance(node.op, Input)}
    computed = [node for node in nodes if node in stored and node not in inputs]
    numbers = {node: number for number, node in enumerate([*inputs, *computed])}

    names = {node: f"T{number}" for number, node in enumerate(computed, 1)}
    names |= dict(zip(roots, outputs, strict=True))
    names |= {node: op.name or f"input{numbers[node] + 1}" for node, op in inputs.items()}
    _make_distinct(names)
    identity = json.dumps([outline(written), rewrite]).encode()
    return Template(
        matrices=tuple(StoredMatrix(names[n], n.shape, n.dtype, n.origin) for n in numbers),
        inputs=tuple(inputs.values()),
        jobs=tuple(_JobBuilder(node, numbers).job(n) for n, node in enumerate(computed, 1)),
        outputs={name: numbers[root] for name, root in zip(outputs, roots, strict=True)},
        fingerprint=hashlib.sha256(identity).hexdigest()[:32],
        rewrites=tuple(rewrites),
        warnings=tuple(integer_product_warnings(written)),
    )


def _make_distinct(names: dict[Node, str]) -> None:
    seen: Counter[str] = Counter()
    for node, name in names.items():
        seen[name] += 1
        if seen[name] > 1:
            names[node] = f"{name}#{seen[name]}"


class _JobBuilder:
    """Writes down everything between one stored node and the stored nodes below it."""

    def __init__(self, root: Node, numbers: Mapping[Node, int]) -> None:
        self._root = root
        self._numbers = numbers
        self._products: list[Product] = []

    def job(self, number: int) -> Job:
        finish = self._pipeline((self._root, False))
        return Job(number, self._numbers[self._root], tuple(self._products), finish)

    def _is_read(self, node: Node) -> bool:
        return node in self._numbers and node != self._root

    def _skip_transposes(self, view: _View) -> _View:
        node, transposed = view
        while isinstance(node.op, Transpose) and not self._is_read(node):
            node, transposed = node.inputs[0], not transposed
        return node, transposed

    def _operands(self, view: _View) -> list[_View]:
        node, transposed = view
        if self._is_read(node) or not isinstance(node.op, TileWise):
            return []
        return [self._skip_transposes((operand, transposed)) for operand in node.inputs]

    def _pipeline(self, last: _View) -> Pipeline:
        views = post_order([self._skip_transposes(last)], self._operands)
        positions = {view: position for position, view in enumerate(views)}
        steps = []
        for node, transposed in views:
            operands = tuple(positions[view] for view in self._operands((node, transposed)))
            shape = (node.shape[1], node.shape[0]) if transposed else node.shape
            op = self._op(node, transposed)
            flips = transposed and isinstance(op, Read | Generated)
            steps.append(Step(op, operands, shape, node.dtype, flips, node.origin))
        return Pipeline(tuple(steps))

    def _op(self, node: Node, transposed: bool) -> Read | ProductResult | Generated | TileWise:
        if self._is_read(node):
            return Read(self._numbers[node])
        if isinstance(node.op, MatMul):
            # (A @ B).T = B.T @ A.T. Products never nest in a job, so this recurses once.
            operands = node.inputs[::-1] if transposed else node.inputs
            left, right = (self._pipeline((operand, transposed)) for operand in operands)
            self._products.append(Product(left, right, node.dtype, node.origin))
            return ProductResult(len(self._products) - 1)
        assert isinstance(node.op, Generated | TileWise)
        return node.op
