"""Operators that pick or join rows. Columns are picked and joined through a transpose."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby, product
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import ONE_OR_MORE, Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term
from cumulon.plans.operators.indexed.places import Blocks, Places
from cumulon.tiles.block_builder import BlockBuilder
from cumulon.tiles.grid import Index, Tile, axis_overlaps
from cumulon.tiles.sparse import AnyTile, rows_of


@dataclass(frozen=True)
class Selection(Gather, ABC):
    """Copies rows. A term's target is (tile of the result, its rows, the operand tile's rows)."""

    @property
    def round_share(self) -> float:
        return 0

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    @abstractmethod
    def moves(self, frame: Frame, rows: slice) -> Iterator[tuple[int, int, Any, Any]]:
        """For these rows of the result: (operand, its row of tiles, rows to fill, rows to take)."""

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        columns: defaultdict[int, list[int]] = defaultdict(list)
        for i, j in wanted:
            columns[i].append(j)
        by_source: defaultdict[tuple[int, int], list[Term]] = defaultdict(list)
        for i, js in columns.items():
            for operand, k, fill, take in self.moves(frame, frame.result.grid.region(i, 0)[0]):
                by_source[operand, k] += (
                    Term(((operand, (k, j)),), ((i, j), fill, take)) for j in js
                )
        return iter(by_source.values())

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        builders = frame.builders(wanted)
        for (_, (index, fill, take)), (tile,) in fed:
            builders[index].put(fill, slice(0, None), rows_of(tile, take))
        return {index: builder.finished() for index, builder in builders.items()}


@dataclass(frozen=True)
class Take(Selection):
    name: str
    """Tells one choice of rows from another."""
    rows: range | Tile = field(repr=False, compare=False)

    @classmethod
    def of_rows(cls, rows: range | Tile) -> "Take":
        if isinstance(rows, range):
            stop = "" if rows.stop < 0 else rows.stop
            step = "" if rows.step == 1 else f":{rows.step}"
            return cls(f"{rows.start}:{stop}{step}", rows)
        return cls(hashlib.blake2b(rows.tobytes(), digest_size=16).hexdigest(), rows)

    def of(self, expr: Expression, origin: str) -> Expression:
        if isinstance(self.rows, range) and self.rows == range(expr.shape[0]):
            return expr
        return Expression(self, (expr,), (len(self.rows), expr.shape[1]), expr.dtype, origin)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (length, columns), rows = inputs[0].shape, self.rows
        ends = (*rows[:1], *rows[-1:]) if isinstance(rows, range) else rows
        is_inside = all(0 <= row < length for row in ends)
        return is_inside and result == ((len(rows), columns), inputs[0].dtype)

    @property
    def is_slice(self) -> bool:
        return isinstance(self.rows, range)

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[0].density

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        if not isinstance(self.rows, range):
            return [Access(0, Axis.INNER, Axis.COLUMNS)]
        spanned = len(self.rows) * abs(self.rows.step) / max(operands[0].shape[0], 1)
        return [Access(0, Axis.ROWS, Axis.COLUMNS, min(spanned, 1))]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        """For an array, a term is one tile of the operand, however many tiles it has rows for."""
        if self.is_slice:
            return super().rounds(frame, part, wanted)
        cuts, rows = np.array(frame.operands[0].grid.rows), np.asarray(self.rows)
        by_source: defaultdict[int, list[Term]] = defaultdict(list)
        for bands, columns in _columns_by_bands(wanted).items():
            chosen = np.concat([rows[frame.result.grid.region(i, 0)[0]] for i in bands])
            for k in np.flatnonzero(np.bincount(cuts[1:].searchsorted(chosen, "right"))).tolist():
                by_source[k] += (Term(((0, (k, j)),), None) for j in columns)
        return iter(by_source.values())

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        if self.is_slice:
            return super().combine(frame, wanted, fed)
        grid, dtype, sparse = frame.result
        blocks, places = Blocks(grid, wanted), Places(frame.operands[0].grid)
        requests: defaultdict[Index, list[tuple[int, Tile, Tile]]] = defaultdict(list)
        for bands, columns in _columns_by_bands(wanted).items():
            for number, group in groupby(bands, lambda i: blocks.place(i)[0]):
                chosen = np.full(blocks.shape((number, 0))[0], -1)
                for i in group:
                    chosen[blocks.place(i)[1]] = self.rows[grid.region(i, 0)[0]]
                for (k, fill, take), j in product(places.of_rows(chosen), columns):
                    requests[k, j].append((number, fill, take))
        builders = {at: BlockBuilder(blocks.shape(at), dtype, sparse) for at in blocks.tiles}
        for term, (tile,) in fed:
            for number, fill, take in requests.pop(index := term.needs[0][1]):
                builders[number, index[1]].put(fill, slice(0, None), rows_of(tile, take))
        made = (blocks.cut(at, builders.pop(at).finished()) for at in blocks.tiles)
        return dict(chain.from_iterable(made))

    def moves(self, frame: Frame, rows: slice) -> Iterator[tuple[int, int, Any, Any]]:
        cuts, chosen = frame.operands[0].grid.rows, self.rows[rows]
        if isinstance(chosen, range):
            if chosen.step == 1:
                for k, take, fill in axis_overlaps(cuts, slice(chosen.start, chosen.stop)):
                    yield 0, k, fill, take
                return
            chosen = np.arange(chosen.start, chosen.stop, chosen.step)
        tiles = np.searchsorted(cuts, chosen, "right") - 1
        order = np.argsort(tiles, kind="stable")
        sources, starts = np.unique(tiles[order], return_index=True)
        for k, places in zip(sources.tolist(), np.split(order, starts[1:]), strict=False):
            yield 0, k, places, chosen[places] - cuts[k]

    def describe(self, operands: Sequence[str]) -> str:
        return f"{operands[0]}[{self.name if self.is_slice else 'indices'}]"


@dataclass(frozen=True)
class Stack(Selection):
    offsets: tuple[int, ...]
    """Where each operand starts, and the end."""
    operand_counts = ONE_OR_MORE

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (rows, columns), _ = result
        heights, widths = zip(*(expr.shape for expr in inputs), strict=True)
        is_tight = self.offsets == (0, *accumulate(heights)) and rows == self.offsets[-1]
        return is_tight and set(widths) == {columns}

    def density(self, expr: Expression) -> float | None:
        if not any(operand.is_sparse for operand in expr.inputs):
            return None
        return sum(map(entries, expr.inputs)) / max(expr.shape[0] * expr.shape[1], 1)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(operand, Axis.ROWS, Axis.COLUMNS) for operand in range(len(operands))]

    def moves(self, frame: Frame, rows: slice) -> Iterator[tuple[int, int, Any, Any]]:
        for operand, taken, filled in axis_overlaps(self.offsets, rows):
            for k, take, fill in axis_overlaps(frame.operands[operand].grid.rows, taken):
                yield operand, k, slice(filled.start + fill.start, filled.start + fill.stop), take

    def describe(self, operands: Sequence[str]) -> str:
        return f"concat({', '.join(operands)})"


@dataclass(frozen=True)
class Diagonal(Gather):
    """The diagonal of a square matrix, as a row."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        rows, columns = inputs[0].shape
        return rows == columns and result == ((1, columns), inputs[0].dtype)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.COLUMNS, Axis.COLUMNS)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        return ([Term(((0, (j, j)),), (0, j))] for _, j in wanted)

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        return {index: tile.diagonal()[None].copy() for (_, index), (tile,) in fed}

    def describe(self, operands: Sequence[str]) -> str:
        return f"diag({operands[0]})"


def _columns_by_bands(wanted: Sequence[Index]) -> dict[tuple[int, ...], list[int]]:
    """Groups the columns of tiles that want the same rows of tiles, which is usually all."""
    bands: defaultdict[int, list[int]] = defaultdict(list)
    for i, j in sorted(wanted):
        bands[j].append(i)
    columns: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for j, rows in bands.items():
        columns[tuple(rows)].append(j)
    return columns


def stack(exprs: Sequence[Expression], origin: str) -> Expression:
    offsets = (0, *accumulate(expr.shape[0] for expr in exprs))
    dtype = np.result_type(*{expr.dtype for expr in exprs})
    return Expression(Stack(offsets), tuple(exprs), (offsets[-1], exprs[0].shape[1]), dtype, origin)


def diagonal(expr: Expression, origin: str) -> Expression:
    return Expression(Diagonal(), (expr,), (1, expr.shape[1]), expr.dtype, origin)
