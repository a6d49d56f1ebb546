"""Random matrices. An element depends only on seed, shape and position; streams are not NumPy's."""

import secrets

import numpy as np

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics.views import OPEN_LOOPS
from cumulon.language.sources import ShapeLike, as_shape
from cumulon.plans.ir.leaves import Random
from cumulon.plans.operators.loops import RandomInLoop
from cumulon.tiles.errors import real_number, whole_number

__all__ = ["normal", "uniform"]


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


def _random(
    distribution: str, offset: float, scale: float, size: ShapeLike | None, seed: int | None
) -> Matrix:
    loops = OPEN_LOOPS.get() if seed is None else ()
    # Without a seed, one is drawn now: a lost tile must come back the same.
    seed = secrets.randbits(64) if seed is None else whole_number(f"{user_line()}: seed", seed, 0)
    values = distribution, seed, offset, scale
    leaf = RandomInLoop(*values, loops) if loops else Random(*values)
    return Matrix.from_leaf(leaf, () if size is None else as_shape(size), np.dtype(float))
