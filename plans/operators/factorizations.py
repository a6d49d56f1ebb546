"""Operators that give whole bands of rows to LAPACK.

Bands follow from shapes alone, so no tiling changes a factor's bits or signs. A routine with
several results packs them into one matrix, which the language slices.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term, Tiled
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Index, Region, Tile, axis_overlaps, even_cuts
from cumulon.tiles.kernels.blocked_factors import cholesky, slogdet
from cumulon.tiles.kernels.solvers import least_squares, solve

SIGN_TOLERANCE = 1e-4
"""Entries this close to a vector's largest count as tied, so that rounding cannot flip its sign."""


@dataclass(frozen=True)
class Banded(Gather, ABC):
    """Cuts the operands and the result into equally many bands, and maps band to band."""

    bands: int = field(default=1, kw_only=True)
    name: ClassVar[str]
    copies: ClassVar[float] = 3
    """How many copies of its operands LAPACK and NumPy hold at once."""
    is_blocked: ClassVar[bool] = False
    """Whether it works through a large matrix in blocks, on several cores."""

    @abstractmethod
    def apply(self, *arrays: Tile) -> Tile: ...

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        """LAPACK checks the shapes, when it runs."""
        return 1 <= self.bands <= max(inputs[0].shape[0], 1)

    @property
    def on_primary(self) -> bool:
        return self.bands == 1

    @property
    def round_share(self) -> float:
        return 1 / self.bands

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(operand, Axis.ROWS, Axis.WHOLE) for operand in range(len(operands))]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        grid = frame.result.grid
        cuts = even_cuts(grid.shape[0], self.bands)
        targets: defaultdict[int, list[tuple[Index, slice, slice]]] = defaultdict(list)
        for index in wanted:
            for band, take, fill in axis_overlaps(cuts, grid.region(*index)[0]):
                targets[band].append((index, take, fill))
        for band, placed in targets.items():
            needs = [
                (number, overlap.tile)
                for number, operand in enumerate(frame.operands)
                for overlap in operand.grid.overlaps(self._region(operand, band))
            ]
            yield [Term(needs, (band, placed))]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        builders = frame.builders(wanted, is_covered=True)
        for (_, (band, placed)), tiles in fed:
            remaining, arrays = iter(tiles), []
            for operand, dtype in zip(frame.operands, self._dtypes(frame), strict=True):
                region = self._region(operand, band)
                pieces = zip(operand.grid.overlaps(region), remaining, strict=False)
                arrays.append(assemble(region, dtype, pieces))
            result = self.apply(*arrays)
            for index, take, fill in placed:
                columns = frame.result.grid.region(*index)[1]
                builders[index].put(fill, slice(None), result[take, columns])
        return {index: builder.finished() for index, builder in builders.items()}

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.name}({', '.join(operands)})"

    def _dtypes(self, frame: Frame) -> list[np.dtype[Any]]:
        """What `apply` gets each operand in."""
        return [frame.result.dtype] * len(frame.operands)

    def _region(self, operand: Tiled, band: int) -> Region:
        rows, columns = operand.grid.shape
        return slice(*even_cuts(rows, self.bands)[band : band + 2]), slice(0, columns)


@dataclass(frozen=True)
class Solve(Banded):
    name = "solve"
    operand_counts = (2,)
    copies = 2
    is_blocked = True

    def apply(self, *arrays: Tile) -> Tile:
        return solve(*arrays)

    def _dtypes(self, frame: Frame) -> list[np.dtype[Any]]:
        # The matrix's own precision says whether it is singular, whatever the right side's.
        own, result = frame.operands[0].dtype, frame.result.dtype
        return [own if own.kind == "f" else result, result]

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        n, k = result.shape
        return 2 * n**3 / 3 + 2 * n**2 * k


@dataclass(frozen=True)
class Inverse(Banded):
    name = "inv"
    copies = 4
    is_blocked = True

    def apply(self, *arrays: Tile) -> Tile:
        return solve(arrays[0])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 8 * result.shape[0] ** 3 / 3


@dataclass(frozen=True)
class Cholesky(Banded):
    name = "cholesky"
    copies = 2
    is_blocked = True

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        shape, dtype = result
        return self.bands == 1 and inputs[0].shape == shape == shape[::-1] and dtype.kind == "f"

    def apply(self, *arrays: Tile) -> Tile:
        return cholesky(arrays[0])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return result.shape[0] ** 3 / 3


@dataclass(frozen=True)
class LogDet(Banded):
    """A row of the determinant's sign and the logarithm of its size."""

    name = "slogdet"
    copies = 2
    is_blocked = True

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        rows, columns = inputs[0].shape
        return self.bands == 1 and rows == columns and result == ((1, 2), np.dtype(float))

    def apply(self, *arrays: Tile) -> Tile:
        return np.array([slogdet(arrays[0])])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * operands[0].shape[0] ** 3 / 3


@dataclass(frozen=True)
class LogProduct(Banded):
    """`LogDet` of a triangular matrix, from its diagonal."""

    name = "log_product"

    def apply(self, *arrays: Tile) -> Tile:
        return np.array([[np.sign(arrays[0]).prod() + 0, np.log(np.abs(arrays[0])).sum()]])


@dataclass(frozen=True)
class Eigvalsh(Banded):
    name = "eigvalsh"
    copies = 2

    def apply(self, *arrays: Tile) -> Tile:
        return np.linalg.eigvalsh(arrays[0])[None]

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 4 * result.shape[1] ** 3 / 3


@dataclass(frozen=True)
class Eigh(Banded):
    """The eigenvectors, with the eigenvalues as one more row."""

    name = "eigh"
    copies = 5

    def apply(self, *arrays: Tile) -> Tile:
        values, vectors = np.linalg.eigh(arrays[0])
        return np.vstack([vectors * leading_signs(vectors.T), values])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 9 * result.shape[1] ** 3


@dataclass(frozen=True)
class Svd(Banded):
    """Of a square matrix: U, Vh and a row of singular values, stacked; or only that row."""

    with_vectors: bool
    name = "svd"
    copies = 9

    def apply(self, *arrays: Tile) -> Tile:
        require_finite(arrays[0], "SVD")
        if not self.with_vectors:
            return np.linalg.svdvals(arrays[0])[None]
        return pack_svd(*np.linalg.svd(arrays[0]))

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return (21 if self.with_vectors else 3) * result.shape[1] ** 3


@dataclass(frozen=True)
class BandR(Banded):
    """TSQR on the way up: the R of each band of the operands, side by side."""

    name = "qr_r"
    operand_counts = (1, 2)

    def apply(self, *arrays: Tile) -> Tile:
        r = np.asarray(np.linalg.qr(np.hstack(arrays), "r"))
        signed: Tile = np.triu(r * _diagonal_signs(r)[:, None])
        return signed

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * operands[0].shape[0] * result.shape[1] ** 2


@dataclass(frozen=True)
class BandQ(Banded):
    """TSQR on the way down: the Q of each band, times that band of a second operand if any.

    It factorises the band again, which is cheaper than storing a Q as large as the matrix.
    """

    name = "qr_q"
    operand_counts = (1, 2)
    copies = 5

    def apply(self, *arrays: Tile) -> Tile:
        q, r = np.linalg.qr(arrays[0])
        signs = _diagonal_signs(r)
        result: Tile = q @ (signs[:, None] * arrays[1]) if arrays[1:] else q * signs
        return result

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        rows, columns = operands[0].shape
        return 4 * rows * columns**2 + 2 * rows * columns * result.shape[1] * (len(operands) - 1)


@dataclass(frozen=True)
class LeastSquares(Banded):
    """The solution, then a row of squared residuals and a row that holds the rank."""

    cutoff: float
    ignores_units: bool = False
    """Whether the rank is judged with the columns scaled alike."""
    name = "lstsq"
    operand_counts = (2,)

    def recipe(self) -> str:
        # Stored work directories hold a hash of this text.
        return f"LeastSquares(bands={self.bands}, cutoff={self.cutoff!r})"

    def apply(self, *arrays: Tile) -> Tile:
        a, b = arrays
        require_finite(a, "lstsq")
        x, rank = least_squares(a, b, self.cutoff, self.ignores_units)
        return np.vstack([x, np.square(a @ x - b).sum(axis=0), np.full(b.shape[1], rank)])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        columns = operands[0].shape[1]
        return 4 * columns**3 + 6 * columns**2 * result.shape[1]


def require_finite(matrix: Tile, routine: str) -> None:
    """LAPACK may never return from a matrix with NaN or infinity."""
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError(f"{routine} did not converge: the matrix holds NaN or infinity")


def pack_svd(u: Tile, values: Tile, vh: Tile) -> Tile:
    signs = leading_signs(vh)
    return np.vstack([u * signs, vh * signs[:, None], values])


def leading_signs(rows: Tile) -> Tile:
    """The sign of each row's entry of largest magnitude; of the first, if several tie."""
    if not rows.size:
        return np.ones(len(rows), rows.dtype)
    sizes = np.abs(rows)
    first = (sizes >= (1 - SIGN_TOLERANCE) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    return np.where(rows[np.arange(len(rows)), first] < 0, -1, 1).astype(rows.dtype)


def _diagonal_signs(r: Tile) -> Tile:
    return np.where(r.diagonal() < 0, -1, 1).astype(r.dtype)
