"""`map_blocks` in a graph, which names the function by its checksum. The code travels apart."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from cumulon.language.graph_values import DTYPES
from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.operators.user_function import MapBlocks, RowForm, Timing

_Name = Annotated[str, msgspec.Meta(max_length=200)]


class _Rows(msgspec.Struct, forbid_unknown_fields=True):
    shape: Annotated[tuple[int, ...], msgspec.Meta(max_length=1)]
    dtype: str
    density: Annotated[float, msgspec.Meta(ge=0, le=1)] | None


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    checksum: _Name
    code_hash: _Name
    label: _Name
    operands: list[_Rows]
    result: _Rows
    row_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)]
    holds_lock: bool


def functions_in(roots: Iterable[Expression]) -> list[bytes]:
    """The pickled functions that the graph of these expressions names."""
    ops = (expr.op for expr in all_expressions(list(roots)))
    return list(dict.fromkeys(op.pickled for op in ops if isinstance(op, MapBlocks)))


def by_checksum(functions: Iterable[bytes]) -> dict[str, bytes]:
    return {hashlib.sha256(each).hexdigest(): each for each in functions}


def encode_function(op: MapBlocks) -> dict[str, Any]:
    *operands, result = (
        _Rows(form.row_shape, form.dtype.name, form.density) for form in (*op.operands, op.result)
    )
    function = _Function(op.checksum, op.code_hash, op.label[:200], operands, result, *op.timing)
    return msgspec.structs.asdict(function)


def decode_function(
    values: dict[str, Any], functions: Mapping[str, bytes], origin: str
) -> MapBlocks:
    """Nothing is unpickled here: only the nodes do that."""
    sent = msgspec.convert(values, _Function)
    if sent.checksum not in functions:
        raise ValueError("its function was not sent with it")
    *operands, result = (
        RowForm(rows.shape, DTYPES[rows.dtype], rows.density)
        for rows in (*sent.operands, sent.result)
    )
    code = functions[sent.checksum], sent.code_hash, sent.label
    timing = Timing(sent.row_seconds, sent.holds_lock)
    return MapBlocks(sent.checksum, tuple(operands), result, *code, origin, timing)
