"""A program as a JSON graph: data that another process can run without its author's files."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from scipy.sparse import csr_array

from cumulon.language.graph_functions import decode_function, encode_function
from cumulon.language.graph_ids import decode_ids, encode_ids
from cumulon.language.graph_values import DTYPES, decode, encode
from cumulon.language.id_matrix import IdMatrix
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.language.semantics.labels import ids_to_save, known, labels_of
from cumulon.language.sources import MAX_LENGTH
from cumulon.plans.ir.expression import Expression, Operator, all_expressions
from cumulon.plans.ir.leaves import Input, Loading
from cumulon.plans.ir.thresholds import DEFAULT_THRESHOLDS
from cumulon.plans.operators.loops import Loop
from cumulon.plans.operators.products import Power
from cumulon.plans.operators.registry import OPERATORS, is_well_formed
from cumulon.plans.operators.selections import Take
from cumulon.plans.operators.tilewise import Ufunc
from cumulon.plans.operators.user_function import MapBlocks
from cumulon.plans.rewrites.triangles import takes_panels
from cumulon.tiles.errors import BadValueError, CumulonError, TooLargeError
from cumulon.tiles.ids import IdColumn
from cumulon.tiles.sources import ArraySource, as_matrix

FORMAT, FORMAT_VERSION = "cumulon graph", 2
"""Version 2 only adds operators and fields, so one reader takes both."""
MAX_OPERATIONS = 10_000
MAX_LARGE_FACTORS = 100
MAX_ORIGIN_LENGTH = 200
_FILE, _ARRAY, _FUNCTION = "File", "Array", "MapBlocks"
_MALFORMED = ValueError, TypeError, LookupError, OverflowError, RecursionError


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    values: dict[str, Any]
    inputs: list[int]
    shape: tuple[int, int]
    dtype: str
    origin: str = ""


class _Output(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    node: int
    shape: tuple[int, ...]
    labels: list[dict[str, Any] | None] = []
    ids: dict[str, Any] | None = None


class _Graph(msgspec.Struct, forbid_unknown_fields=True):
    """The stored format, which calls an expression a node."""

    format: str
    version: int
    rewrite: bool
    nodes: list[_Entry]
    outputs: dict[str, _Output]


def to_graph(program: Program) -> dict[str, Any]:
    """A loaded matrix travels as its path, and any other input as its values."""
    roots = [matrix.node for matrix in program.outputs.values()]
    numbers = {expr: number for number, expr in enumerate(all_expressions(roots))}
    entries = [
        _Entry(
            *_encode_operator(n), [numbers[m] for m in n.inputs], n.shape, n.dtype.name, n.origin
        )
        for n in numbers
    ]
    outputs = {
        name: _encode_output(matrix, numbers[matrix.node], program.value_ids.get(name))
        for name, matrix in program.outputs.items()
    }
    graph = _Graph(FORMAT, FORMAT_VERSION, program.rewrite, entries, outputs)
    return dict(msgspec.to_builtins(graph, enc_hook=lambda number: number.item()))


def from_graph(
    document: Any, load: Callable[[Loading], Matrix], functions: Mapping[str, bytes] | None = None
) -> Program:
    """`load` opens each file, or refuses to. `functions` are those of `map_blocks`, by checksum."""
    try:
        graph = msgspec.convert(document, _Graph)
    except msgspec.ValidationError as error:
        raise BadValueError(f"the graph is malformed: {error}") from None
    if graph.format != FORMAT or not 1 <= graph.version <= FORMAT_VERSION:
        raise BadValueError(f"the graph is not a {FORMAT} of version 1 to {FORMAT_VERSION}")
    if len(graph.nodes) > MAX_OPERATIONS:
        raise TooLargeError(
            f"the graph has {len(graph.nodes):,} operations, and the limit is {MAX_OPERATIONS:,}. "
            "A loop by cm.iterate counts only once"
        )
    exprs: list[Expression] = []
    files = _Files(load)
    for entry in graph.nodes:
        try:
            exprs.append(_decode_expression(entry, exprs, files, functions or {}))
        except CumulonError:
            raise
        except _MALFORMED as error:
            place = f"node {len(exprs)}, {entry.op[:40]!r}"
            raise BadValueError(f"the graph is malformed at {place}: {error}") from None
    if sum(takes_panels(expr, DEFAULT_THRESHOLDS) for expr in exprs) > MAX_LARGE_FACTORS:
        raise TooLargeError(
            f"the graph has over {MAX_LARGE_FACTORS} large Cholesky factors and triangular solves, "
            "the limit. A loop by cm.iterate counts only once"
        )
    factors = sum(expr.op.exponent for expr in exprs if isinstance(expr.op, Power))
    if factors > MAX_OPERATIONS:
        raise TooLargeError(
            f"the graph's matrix powers add up to over {MAX_OPERATIONS:,}, the limit"
        )
    outputs: dict[str, Any] = {}
    for name, output in graph.outputs.items():
        expr = exprs[output.node] if 0 <= output.node < len(exprs) else None
        # A loop has no value of its own.
        expr = None if expr and isinstance(expr.op, Loop) else expr
        if not expr or len(output.shape) > 2 or as_matrix(output.shape) != expr.shape:
            raise BadValueError(f"the graph is malformed: its output {name!r} fits no node")
        try:
            outputs[name] = _decode_output(output, expr, files)
        except CumulonError:
            raise
        except _MALFORMED as error:
            raise BadValueError(f"the graph is malformed at the ids of {name!r}: {error}") from None
    if "rewrite" in outputs:
        raise BadValueError("the graph is malformed: no output can be called rewrite")
    return Program(rewrite=graph.rewrite, **outputs)


class _Files:
    """The files of a graph. One that a node has opened is not opened again for its ids."""

    def __init__(self, load: Callable[[Loading], Matrix]) -> None:
        self._load, self._opened = load, dict[str, Matrix]()

    def matrix(self, values: dict[str, Any]) -> Matrix:
        if len(self._opened) >= MAX_OPERATIONS:
            raise TooLargeError(f"the graph loads over {MAX_OPERATIONS:,} files, the limit")
        loading = msgspec.convert(values, Loading)
        options = {name: decode(value) for name, value in loading.options.items()}
        self._opened[repr(values)] = self._load(dataclasses.replace(loading, options=options))
        return self._opened[repr(values)]

    def ids(self, values: dict[str, Any], axis: int) -> IdColumn:
        matrix = self._opened[key] if (key := repr(values)) in self._opened else self.matrix(values)
        if (labels := known(matrix.labels[axis])) is None:
            raise ValueError("its file has no ids")
        return labels.column


def names_functions(document: dict[str, Any]) -> bool:
    """Whether a graph that `from_graph` has taken before needs its `functions`."""
    return any(entry["op"] == _FUNCTION for entry in document["nodes"])


def _encode_loading(loading: Loading, origin: str) -> dict[str, Any]:
    if loading.has_credentials:
        raise BadValueError(
            f"{origin}: credentials never enter a graph. Load {loading.path} with no "
            "password, query or storage_options"
        )
    options = {name: encode(value) for name, value in loading.options.items()}
    return {"path": loading.path, "format": loading.format, "options": options}


def _encode_output(matrix: Matrix, node: int, value_ids: IdColumn | None) -> _Output:
    def encoded(ids: IdColumn | None) -> dict[str, Any] | None:
        if ids is None:
            return None
        return encode_ids(ids, lambda loaded: _encode_loading(loaded.loading, matrix.node.origin))

    labels = [encoded(ids_to_save(each)) for each in matrix.labels]
    return _Output(node, matrix.shape, labels if any(labels) else [], encoded(value_ids))


def _decode_output(output: _Output, expr: Expression, files: _Files) -> Matrix | IdMatrix:
    axes = [None if each is None else decode_ids(each, files.ids) for each in output.labels]
    for ids, length in zip(axes, output.shape, strict=bool(axes)):
        if ids and ids.length != length:
            raise ValueError(f"an axis of {length:,} has {ids.length:,} ids")
    matrix = Matrix(expr, output.shape, [labels_of(ids, of_table=False) for ids in axes])
    if output.ids is None:
        return matrix
    if expr.dtype.kind not in "iu":
        raise ValueError("positions are integers")
    return IdMatrix(matrix, decode_ids(output.ids, files.ids))


def _encode_operator(expr: Expression) -> tuple[str, dict[str, Any]]:
    op = expr.op
    if isinstance(op, Input) and op.loading:
        return _FILE, _encode_loading(op.loading, expr.origin)
    if isinstance(op, Input):
        if not isinstance(op.source, ArraySource):
            raise BadValueError(f"{expr.origin}: a placeholder or persisted matrix cannot be sent")
        return _ARRAY, {"array": encode(op.source.array)}
    if isinstance(op, MapBlocks):
        return _FUNCTION, encode_function(op)
    values = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    if not isinstance(op, Ufunc):
        values = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    return type(op).__name__, {name: encode(value) for name, value in values.items()}


def _decode_expression(
    entry: _Entry, earlier: list[Expression], files: _Files, functions: Mapping[str, bytes]
) -> Expression:
    if not all(0 <= number < len(earlier) for number in entry.inputs):
        raise ValueError("an operand is not an earlier node")
    if entry.dtype not in DTYPES or not all(0 <= length <= MAX_LENGTH for length in entry.shape):
        raise ValueError("its dtype or shape is out of range")
    inputs, dtype = tuple(earlier[number] for number in entry.inputs), DTYPES[entry.dtype]
    origin = entry.origin[-MAX_ORIGIN_LENGTH:]
    if entry.op in (_FILE, _ARRAY):
        expr = _decode_input(entry, files)
        if expr.form != (entry.shape, dtype):
            raise BadValueError(f"{origin}: the input no longer has the shape and dtype it had")
        return dataclasses.replace(expr, origin=origin)
    op: Operator
    if entry.op == _FUNCTION:
        op = decode_function(entry.values, functions, origin)
    elif entry.op in OPERATORS:
        op = _decode_operator(OPERATORS[entry.op], {k: decode(v) for k, v in entry.values.items()})
    else:
        raise ValueError("there is no such operator")
    if not is_well_formed(op, inputs, (entry.shape, dtype)):
        raise ValueError("its values, operands, shape and dtype do not agree, or are past a limit")
    return Expression(op, inputs, entry.shape, dtype, origin)


def _decode_input(entry: _Entry, files: _Files) -> Expression:
    if entry.op == _FILE:
        return files.matrix(entry.values).node
    (array,) = map(decode, entry.values.values())
    if not (isinstance(array, np.ndarray | csr_array) and array.ndim <= 2):
        raise ValueError("it holds no matrix")
    return Matrix.from_leaf(Input(None, ArraySource(array)), array.shape, array.dtype).node


def _decode_operator(kind: type[Operator], values: dict[str, Any]) -> Operator:
    if kind is Ufunc:
        return Ufunc(str(values["name"]), tuple(values["constants"]))
    if kind is Take:
        rows = values["rows"]
        if not isinstance(rows, range):
            rows = np.asarray(rows).astype(np.intp, casting="safe").reshape(len(rows))
        return Take.of_rows(rows)
    return msgspec.convert(values, kind)
