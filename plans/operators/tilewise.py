"""Operators whose tile needs only the matching tile of each operand, and the transpose."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import (
    ONE_OR_MORE,
    Expression,
    Form,
    Operator,
    Sized,
    entries,
    fill,
)
from cumulon.plans.ir.leaves import Eye, Scalar
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.elementwise import apply_sparse
from cumulon.tiles.kernels.integers import can_fail, require_fit, require_true_result
from cumulon.tiles.sparse import AnyTile, as_dense, can_be_sparse, from_entries, is_sparse

Constant = Scalar | np.generic
ZeroSets = tuple[tuple[int, ...], ...]
"""Groups of sparse operands. The result is zero wherever all of one group are."""

SPECIAL = "special."
"""It starts the name of a ufunc of `scipy.special`."""
_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "power": "**",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
}


class PlainCall(NamedTuple):
    """A ufunc, with a number or, for an operand, None for each of its arguments."""

    function: np.ufunc
    constants: tuple[Constant | None, ...]


@dataclass(frozen=True)
class TileWise(Operator, ABC):
    """Operands broadcast as in NumPy."""

    @abstractmethod
    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        """`sparse` marks operands whose zeros are absent entries. `spare` is an operand of the
        result's shape and dtype that may be overwritten."""

    @abstractmethod
    def describe(self, operands: Sequence[str]) -> str: ...

    def plain_call(
        self, operands: Sequence[np.dtype[Any]], result: np.dtype[Any]
    ) -> PlainCall | None:
        """The ufunc that does all that `apply` does to dense matrices of those dtypes, if any."""
        return None

    @property
    def branches(self) -> Sequence[int]:
        """The operands of which it takes only some elements."""
        return ()

    def takes_branch(self, branch: int, arrays: Sequence[Tile]) -> Tile:
        """Which elements of a branch it takes. It does not read the branches among `arrays`."""
        raise NotImplementedError

    def of(self, operands: Sequence[Expression], origin: str) -> Expression:
        rows, columns = np.broadcast_shapes(*(expr.shape for expr in operands))
        # The kernel, run on no data, gives NumPy's own dtype and NumPy's own errors.
        with np.errstate(all="ignore"):
            dtype = self.apply([np.empty((0, 0), expr.dtype) for expr in operands]).dtype
        return Expression(self, tuple(operands), (rows, columns), dtype, origin)

    @property
    def zeros_may_turn_nan(self) -> bool:
        """Whether its zero sets fail for some values of the other operands: 0 / 0 is NaN."""
        return False

    def zero_sets(self, operands: Sequence[Expression]) -> ZeroSets:
        if all(expr.is_sparse for expr in operands):
            with np.errstate(all="ignore"), suppress(ValueError, OverflowError):
                if self.apply([np.zeros(1, expr.dtype) for expr in operands])[0] == 0:
                    return (tuple(range(len(operands))),)
        return ()

    def apply_sparse(
        self, tiles: Sequence[AnyTile], sparse: Sequence[bool], zero_sets: ZeroSets
    ) -> AnyTile:
        return apply_sparse(lambda arrays: self.apply(arrays, sparse), tiles, zero_sets)

    def apply_to_stored(self, tile: AnyTile) -> AnyTile:
        """If it `keeps_stored_zeros`, for its one operand. An entry that turns zero is absent."""
        found = tile.tocoo()
        values = self.apply([found.data], [True])
        kept = values != 0 if values.dtype.kind == "b" else (values != 0) | (found.data == 0)
        values[values == 0] = 0
        return from_entries(values[kept], found.row[kept], found.col[kept], tile.shape)

    def density(self, expr: Expression) -> float | None:
        # Upper bounds: operands often share their pattern, so independence would promise too much.
        sums = (
            min(1.0, sum(map(fill, {expr.inputs[at] for at in group})))
            for group in self.zero_sets(expr.inputs)
        )
        return min(sums, default=None)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(result)


@dataclass(frozen=True)
class Ufunc(TileWise):
    """A ufunc of NumPy or SciPy, `where` or `clip`. `constants` has a number, or None for an
    operand, for each argument."""

    name: str
    constants: tuple[Constant | None, ...]
    operand_counts = ONE_OR_MORE

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        if not all(isinstance(value, int | float | np.generic | None) for value in self.constants):
            return False
        operands = sum(value is None for value in self.constants)
        is_call = (len(self.constants), operands) == (_argument_count(self.name), len(inputs))
        return is_call and self.of(inputs, "").form == result

    def signature(self) -> str:
        return self.name

    @property
    def keeps_stored_zeros(self) -> bool:
        numbers = [value for value in self.constants if value is not None]
        is_of_one = len(numbers) == len(self.constants) - 1
        return is_of_one and self.name != "where" and all(map(_is_finite, numbers))

    def plain_call(
        self, operands: Sequence[np.dtype[Any]], result: np.dtype[Any]
    ) -> PlainCall | None:
        function = _function(self.name)
        if not isinstance(function, np.ufunc) or (result.kind in "iu" and can_fail(self.name)):
            return None
        if function is np.power and self.constants == (None, 2) and operands[0] == result:
            return PlainCall(np.square, (None,))
        return PlainCall(function, self.constants)

    @property
    def branches(self) -> Sequence[int]:
        is_choice = self.name == "where" and self.constants[0] is None
        return range(1, self.constants.count(None)) if is_choice else ()

    def takes_branch(self, branch: int, arrays: Sequence[Tile]) -> Tile:
        is_first = branch == 1 and self.constants[1] is None
        is_taken: Tile = (arrays[0] != 0) == is_first
        return is_taken

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        function = _function(self.name)
        if can_fail(self.name) and any(array.dtype.kind != "f" for array in arrays):
            dtype = function(*self.arguments([np.empty(0, array.dtype) for array in arrays])).dtype
            if dtype.kind in "iu":
                require_true_result(self.name, self.arguments(arrays), dtype)
        has_absent = self.name == "multiply" and any(sparse)
        if spare is not None and isinstance(function, np.ufunc) and not has_absent:
            result: Tile = function(*self.arguments(arrays), out=spare)
        else:
            result = function(*self.arguments(arrays))
        if has_absent and result.dtype.kind == "f" and np.isnan(result).any():
            for array, absent in zip(arrays, sparse, strict=True):
                np.copyto(result, 0, where=absent and array == 0)
        return result

    def zero_sets(self, operands: Sequence[Expression]) -> ZeroSets:
        sparse = [at for at, expr in enumerate(operands) if expr.is_sparse]
        if not sparse:
            return ()
        if self.name in ("multiply", "bitwise_and", "logical_and"):
            return tuple((at,) for at in sparse)
        if self._divides_by_matrix():
            return ((0,),) if sparse == [0] else ()
        if self.name != "where":
            return super().zero_sets(operands)
        positions = self.arguments(range(len(operands)))
        found = []
        for pair in ((1, 2), (0, 2)):
            group = tuple(positions[at] for at in pair if self.constants[at] is None)
            if group and set(group) <= set(sparse) and not any(self.constants[at] for at in pair):
                found.append(group)
        return tuple(found)

    @property
    def zeros_may_turn_nan(self) -> bool:
        return self._divides_by_matrix()

    def apply_sparse(
        self, tiles: Sequence[AnyTile], sparse: Sequence[bool], zero_sets: ZeroSets
    ) -> AnyTile:
        if self._divides_by_matrix():
            divisor = as_dense(tiles[1])
            if not divisor.all() or np.isnan(divisor).any():
                zero_sets = ()
        return super().apply_sparse(tiles, sparse, zero_sets)

    def describe(self, operands: Sequence[str]) -> str:
        arguments = [str(argument) for argument in self.arguments(operands)]
        if self.name in _SYMBOLS:
            return f"({arguments[0]} {_SYMBOLS[self.name]} {arguments[1]})"
        return f"{self.name}({', '.join(arguments)})"

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if constant is None else constant for constant in self.constants]

    def _divides_by_matrix(self) -> bool:
        return self.name == "divide" and all(constant is None for constant in self.constants)


@dataclass(frozen=True)
class DiagonalProduct(Ufunc):
    """A product with a diagonal matrix that was written dense and is held sparse. As in NumPy, its
    zeros times NaN or infinity are NaN."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return self.name == "multiply" and super().admits(inputs, result)

    def recipe(self) -> str:
        return Ufunc(self.name, self.constants).recipe()

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        return super().apply(arrays, (), spare)

    @property
    def zeros_may_turn_nan(self) -> bool:
        return True

    def apply_sparse(
        self, tiles: Sequence[AnyTile], sparse: Sequence[bool], zero_sets: ZeroSets
    ) -> AnyTile:
        factors = self.arguments([tile.data if is_sparse(tile) else tile for tile in tiles])
        is_finite = all(np.isfinite(factor).all() for factor in factors)
        return super().apply_sparse(tiles, sparse, zero_sets if is_finite else ())


@dataclass(frozen=True)
class Cast(TileWise):
    dtype_name: str

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        shape, dtype = result
        return (shape, dtype.name) == (inputs[0].shape, self.dtype_name)

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        require_fit(arrays[0], np.dtype(self.dtype_name))
        return arrays[0].astype(self.dtype_name)

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.dtype_name}({operands[0]})"


@dataclass(frozen=True)
class IsEntry(TileWise):
    """Where a sparse matrix has entries, stored zeros among them, or a dense one is not zero."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return result == (inputs[0].shape, np.dtype(bool))

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        return arrays[0].astype(bool)

    def apply_to_stored(self, tile: AnyTile) -> AnyTile:
        found = tile.tocoo()
        return from_entries(np.ones(tile.nnz, bool), found.row, found.col, tile.shape)

    def describe(self, operands: Sequence[str]) -> str:
        return f"is_entry({operands[0]})"


@dataclass(frozen=True)
class AtEntries(TileWise):
    """Another operator, applied only where the first operand, a sparse mask, has entries."""

    inner: TileWise
    sparse: tuple[bool, ...]
    """Which operands were sparse before the mask was applied."""

    @property
    def branches(self) -> Sequence[int]:
        return [branch + 1 for branch in self.inner.branches]

    def takes_branch(self, branch: int, arrays: Sequence[Tile]) -> Tile:
        is_taken: Tile = (arrays[0] != 0) & self.inner.takes_branch(branch - 1, arrays[1:])
        return is_taken

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        try:
            values = self.inner.apply(arrays[1:], self.sparse)
        except OverflowError:
            # Only the mask's entries count: elsewhere the operands have not been computed.
            is_entry, *operands = np.broadcast_arrays(arrays[0] != 0, *arrays[1:])
            entries = self.inner.apply([operand[is_entry] for operand in operands], self.sparse)
            values = np.zeros(is_entry.shape, entries.dtype)
            values[is_entry] = entries
        return np.where(arrays[0] != 0, values, values.dtype.type(0))

    def zero_sets(self, operands: Sequence[Expression]) -> ZeroSets:
        return ((0,),)

    def describe(self, operands: Sequence[str]) -> str:
        return self.inner.describe(operands[1:])


@dataclass(frozen=True)
class Transpose(Operator):
    """Never run: lowering folds it into the reads below it."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return result == (inputs[0].shape[::-1], inputs[0].dtype)

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[0].density

    def rebuilt(self, expr: Expression, inputs: tuple[Expression, ...]) -> Expression:
        return transpose(inputs[0])


def _is_finite(number: Any) -> bool:
    """An integer may be too large for a float."""
    return bool(-np.inf < number < np.inf)


def _function(name: str) -> Any:
    """None if there is none of that name."""
    if not name.startswith(SPECIAL):
        return vars(np).get(name)
    import scipy.special

    return vars(scipy.special).get(name.removeprefix(SPECIAL))


def name_of_ufunc(function: np.ufunc) -> str | None:
    """What `Ufunc` calls it, if it is NumPy's or SciPy's, and element-wise or a product."""
    if function is np.matmul:
        return "matmul"
    names = function.__name__, SPECIAL + function.__name__
    return next((n for n in names if _function(n) is function and _argument_count(n)), None)


def _argument_count(name: str) -> int | None:
    """None for the rest of NumPy and SciPy, which also have functions that read files."""
    function = _function(name)
    if isinstance(function, np.ufunc) and function.nout == 1 and not function.signature:
        return function.nin
    return {"where": 3, "clip": 3}.get(name)


def transpose(expr: Expression) -> Expression:
    if isinstance(expr.op, Transpose):
        return expr.inputs[0]
    return Expression(Transpose(), (expr,), (expr.shape[1], expr.shape[0]), expr.dtype, expr.origin)


def untransposed(expr: Expression) -> Expression:
    return expr.inputs[0] if isinstance(expr.op, Transpose) else expr


def cast(expr: Expression, dtype: np.dtype[Any], origin: str) -> Expression:
    return expr if expr.dtype == dtype else Cast(dtype.name).of([expr], origin)


def ufunc(name: str, arguments: Sequence[Expression | Constant], origin: str) -> Expression:
    constants = tuple(None if isinstance(value, Expression) else value for value in arguments)
    return Ufunc(name, constants).of([a for a in arguments if isinstance(a, Expression)], origin)


def as_diagonal_product(product: Expression) -> Expression:
    assert isinstance(product.op, Ufunc)
    return dataclasses.replace(product, op=DiagonalProduct(product.op.name, product.op.constants))


def sparse_if_diagonal(expr: Expression, depth: int = 0) -> Expression:
    """A multiple of `eye`, or a `diag(v)`, as a sparse matrix; anything else as it is."""
    if isinstance(expr.op, Eye) and can_be_sparse(expr.dtype):
        return dataclasses.replace(expr, op=Eye(expr.op.diagonal, sparse=True))
    if depth == 3 or expr.is_sparse or not isinstance(expr.op, TileWise | Transpose):
        return expr
    changed = expr.with_inputs(sparse_if_diagonal(operand, depth + 1) for operand in expr.inputs)
    if not changed.is_sparse:
        return expr
    if isinstance(op := changed.op, Ufunc) and op.name == "multiply" and expr.dtype.kind == "f":
        factors = (value for value in op.constants if value is not None)
        if len(expr.inputs) > 1 or not all(np.isfinite(float(value)) for value in factors):
            return as_diagonal_product(changed)
    return changed
