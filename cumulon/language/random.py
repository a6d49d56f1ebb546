"""Random matrices. An element depends only on seed, shape and position; streams are not NumPy's."""

import math
import secrets
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.arrays import as_dtype
from cumulon.language.semantics.reductions import reduced_axes
from cumulon.language.semantics.views import OPEN_LOOPS
from cumulon.language.sources import ShapeLike, as_shape
from cumulon.plans.ir.expression import Scope
from cumulon.plans.ir.leaves import Random
from cumulon.plans.operators.iterations import RandomInLoop
from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    CumulonError,
    from_numpy,
    real_number,
    whole_number,
)
from cumulon.tiles.kernels.random import can_draw

__all__ = ["Generator", "default_rng", "normal", "uniform"]


def normal(
    loc: float = 0.0, scale: float = 1.0, size: ShapeLike | None = None, *, seed: int | None = None
) -> Matrix:
    """A matrix of normally distributed numbers.

    Parameters
    ----------
    loc, scale : float
        The mean and the standard deviation.
    size : int or tuple of int, optional
        The shape; by default a scalar.
    seed : int, optional
        By default a new one, and inside `iterate` a new one in each iteration.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> print(cm.random.normal(5, 1, (100, 100), seed=0).mean().compute().round())
    5.0
    """
    loc = real_number(f"{user_line()}: loc", loc)
    return _random("normal", loc, real_number(f"{user_line()}: scale", scale, 0), size, seed)


def uniform(
    low: float = 0.0, high: float = 1.0, size: ShapeLike | None = None, *, seed: int | None = None
) -> Matrix:
    """A matrix of uniformly distributed numbers.

    Parameters
    ----------
    low, high : float
        The ends of the interval.
    size : int or tuple of int, optional
        The shape; by default a scalar.
    seed : int, optional
        By default a new one, and inside `iterate` a new one in each iteration.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> print(cm.random.uniform(0, 10, (100, 100), seed=0).mean().compute().round())
    5.0
    """
    low = real_number(f"{user_line()}: low", low)
    return _random("uniform", low, real_number(f"{user_line()}: high", high) - low, size, seed)


class Generator:
    """What `default_rng` returns. Its methods take NumPy's arguments, and give lazy matrices.

    Each call gives new numbers, and inside `iterate` so does each iteration. The same calls on a
    generator with the same seed give the same numbers, which are not NumPy's.

    Parameters
    ----------
    seed : int or sequence of int, optional
        By default a new one.

    Examples
    --------
    >>> cm.random.Generator(0).random((2, 3))
    cumulon.Matrix(shape=(2, 3), dtype=float64)
    """

    def __init__(self, seed: int | Sequence[int] | None = None) -> None:
        try:
            self._seeds = np.random.SeedSequence(int(seed) if isinstance(seed, Matrix) else seed)
        except CumulonError:
            raise
        except (TypeError, ValueError) as error:
            raise from_numpy(error, f"{user_line()}: the seed") from None

    def random(self, size: ShapeLike | None = None, dtype: DTypeLike = float) -> Matrix:
        """Uniform numbers from 0 to below 1.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape; by default a scalar.
        dtype : dtype
            float64 or float32.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> print((cm.random.default_rng(0).random(100) < 1).all().compute())
        True
        """
        if _real_dtype(dtype) == np.float32:
            # Rounding a float64 could give 1.
            return self._draw("integers", 0, 2**24, size, np.int32).astype(dtype) / 2**24
        return self._draw("uniform", 0.0, 1.0, size)

    def standard_normal(self, size: ShapeLike | None = None, dtype: DTypeLike = float) -> Matrix:
        """Normal numbers with mean 0 and standard deviation 1.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape; by default a scalar.
        dtype : dtype
            float64 or float32.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> print(cm.random.default_rng(0).standard_normal(10_000).std().compute().round(1))
        1.0
        """
        return self._draw("normal", 0.0, 1.0, size).astype(_real_dtype(dtype))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: ShapeLike | None = None) -> Matrix:
        """Normally distributed numbers.

        Parameters
        ----------
        loc, scale : float or array_like
            The mean and the standard deviation.
        size : int or tuple of int, optional
            The shape; by default that of `loc` and `scale` together.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> cm.random.default_rng(0).normal([1, 50], 0.1, (100, 2)).mean(0).compute().round()
        array([ 1., 50.])
        """
        if not isinstance(scale, Matrix):
            real_number(f"{user_line()}: scale", np.min(scale, initial=0), 0)
        return self._scaled("normal", loc, scale, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: ShapeLike | None = None) -> Matrix:
        """Uniformly distributed numbers.

        Parameters
        ----------
        low, high : float or array_like
            The ends of the interval.
        size : int or tuple of int, optional
            The shape; by default that of `low` and `high` together.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> print(cm.random.default_rng(0).uniform(0, 10, 10_000).mean().compute().round())
        5.0
        """
        if isinstance(low, Real) and isinstance(high, Real):
            return self._scaled("uniform", low, float(high) - float(low), size)
        return self._scaled("uniform", low, asarray(high, float) - asarray(low, float), size)

    def integers(
        self,
        low: int,
        high: int | None = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Matrix:
        """Integers that are all equally likely.

        Parameters
        ----------
        low, high : int
            From `low` to below `high`; without `high`, from 0 to below `low`.
        size : int or tuple of int, optional
            The shape; by default a scalar.
        dtype : dtype
            An integer type, or bool.
        endpoint : bool
            Whether the upper end is included.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> print(cm.random.default_rng(0).integers(1, 7, 1000).max().compute())
        6
        """
        ends = (0, low) if high is None else (low, high)
        first, stop = (whole_number(f"{user_line()}: an end", end, -(2**63)) for end in ends)
        stop += bool(endpoint)
        if not can_draw(first, stop - first, kind := as_dtype(dtype)):
            raise BadValueError(
                f"{user_line()}: cannot draw {kind} from {first} to below {stop}: that needs at "
                "least one integer, and a dtype that holds them all"
            )
        return self._draw("integers", first, stop - first, size, kind)

    def choice(self, a: Any, size: ShapeLike | None = None, replace: bool = True) -> Matrix:
        """A sample of the numbers below `a`, or of a matrix's rows, which are all equally likely.

        Parameters
        ----------
        a : int or array_like
            A length, or what to draw from.
        size : int or tuple of int, optional
            The shape; by default a single draw.
        replace : bool
            Whether the same one can be drawn again.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> sorted(cm.random.default_rng(0).choice([4, 7], 2, replace=False).compute().tolist())
        [4, 7]
        """
        if not isinstance(a, Integral):
            return (matrix := asarray(a))[self.choice(len(matrix), size, replace)]
        if replace:
            return self.integers(int(a), size=size)
        shape = () if size is None else as_shape(size)
        name = f"{user_line()}: the size of a sample without replacement"
        count = whole_number(name, math.prod(shape), 0, int(a))
        return self.permutation(a)[:count].reshape(shape)

    def permutation(self, x: Any, axis: int = 0) -> Matrix:
        """The numbers below `x`, or the rows of a matrix, in a random order.

        Parameters
        ----------
        x : int or array_like
            A length, or what to shuffle.
        axis : int
            The axis of a matrix to shuffle along.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> sorted(cm.random.default_rng(0).permutation(4).compute().tolist())
        [0, 1, 2, 3]
        """
        if isinstance(x, Integral):
            return self._draw("permutation", 0, 1, int(x), np.int64)
        if not (matrix := asarray(x)).ndim:
            raise BadTypeError(f"{user_line()}: permutation takes an integer, a vector or a matrix")
        (at,) = reduced_axes(axis, matrix.ndim, user_line())
        order = self.permutation(matrix.shape[at])
        return matrix[:, order] if at else matrix[order]

    def _scaled(self, distribution: str, offset: Any, scale: Any, size: ShapeLike | None) -> Matrix:
        if isinstance(offset, Real) and isinstance(scale, Real):
            offset, scale = (real_number(f"{user_line()}: a parameter", x) for x in (offset, scale))
            return self._draw(distribution, offset, scale, size)
        offset, scale = asarray(offset, float), asarray(scale, float)
        shape = (offset + scale).shape if size is None else as_shape(size)
        drawn: Matrix = offset + scale * self._draw(distribution, 0.0, 1.0, shape)
        if drawn.shape != shape:
            raise BadValueError(
                f"{user_line()}: parameters of shapes {offset.shape} and {scale.shape} do not "
                f"broadcast to the size {shape}"
            )
        return drawn

    def _draw(
        self,
        distribution: str,
        offset: float,
        scale: float,
        size: ShapeLike | None,
        dtype: DTypeLike = float,
    ) -> Matrix:
        seed = int(self._seeds.spawn(1)[0].generate_state(1, np.uint64)[0])
        return _matrix(Random(distribution, seed, offset, scale), OPEN_LOOPS.get(), size, dtype)


def default_rng(seed: int | Sequence[int] | Generator | None = None) -> Generator:
    """A source of random matrices that are reproducible, and new at each call and each iteration.

    Parameters
    ----------
    seed : int, sequence of int or Generator, optional
        By default a new one. A generator is returned as it is.

    Returns
    -------
    Generator

    Examples
    --------
    >>> rng = cm.random.default_rng(0)
    >>> walk = cm.iterate(lambda x: x + rng.normal(size=1000), cm.zeros(1000), 100).state
    >>> print(walk.std().compute().round(-1))
    10.0
    """
    return seed if isinstance(seed, Generator) else Generator(seed)


def _real_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if (parsed := as_dtype(dtype)) not in (np.float32, np.float64):
        raise BadTypeError(f"{user_line()}: the dtype must be float64 or float32, not {parsed}")
    return parsed


def _random(
    distribution: str, offset: float, scale: float, size: ShapeLike | None, seed: int | None
) -> Matrix:
    loops = OPEN_LOOPS.get() if seed is None else ()
    # Without a seed, one is drawn now: a lost tile must come back the same.
    seed = secrets.randbits(64) if seed is None else whole_number(f"{user_line()}: seed", seed, 0)
    return _matrix(Random(distribution, seed, offset, scale), loops, size, float)


def _matrix(leaf: Random, loops: Scope, size: ShapeLike | None, dtype: DTypeLike) -> Matrix:
    if loops:
        leaf = RandomInLoop(leaf.distribution, leaf.seed, leaf.offset, leaf.scale, loops)
    return Matrix.from_leaf(leaf, () if size is None else as_shape(size), np.dtype(dtype))
