"""NumPy's other names for products, and `einsum`."""

import math
import re
import string
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.functions import diag
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.routines.shapes import one_axis
from cumulon.language.subscripts.writing import with_diagonal
from cumulon.plans.ir.expression import Expression
from cumulon.tiles.errors import BadValueError, NoLazyFormError, from_numpy


def dot(a: Any, b: Any) -> Matrix:
    """`a @ b`, or `a * b` if either is a scalar.

    Examples
    --------
    >>> print(cm.dot([1, 2], [3, 4]).compute())
    11
    """
    left, right = asarray(a), asarray(b)
    return left @ right if left.ndim and right.ndim else left * right


def inner(a: Any, b: Any) -> Matrix:
    """The product over the last axis of both.

    Examples
    --------
    >>> cm.inner([[1, 2]], [[3, 4]]).compute()
    array([[11]])
    """
    left, right = asarray(a), asarray(b)
    return dot(left, right.T if left.ndim else right)


def vdot(a: Any, b: Any) -> Matrix:
    """The sum of the products of all matching elements.

    Examples
    --------
    >>> print(cm.vdot(cm.eye(2), [[1, 2], [3, 4]]).compute())
    5.0
    """
    left, right = asarray(a), asarray(b)
    if left.ndim == 2 and left.shape == right.shape:
        return einsum("ij,ij", left, right)
    return left.ravel() @ right.ravel()


def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Matrix:
    """The products of matching vectors along an axis.

    Examples
    --------
    >>> cm.vecdot([[1, 2], [3, 4]], [1, 1]).compute()
    array([3, 7])
    """
    left, right = (m.T if not one_axis(m, axis) else m for m in map(asarray, (x1, x2)))
    if left.shape[-1] != right.shape[-1]:
        raise BadValueError(f"{user_line()}: cannot multiply {np.shape(x1)} by {np.shape(x2)}")
    return einsum("...i,...i", left, right)


def outer(a: Any, b: Any) -> Matrix:
    """The product of each element of `a` with each of `b`.

    Examples
    --------
    >>> cm.outer([1, 2], [3, 4]).compute().tolist()
    [[3, 4], [6, 8]]
    """
    # As a matrix product, it takes part in the compiler's choice of order.
    return asarray(a).ravel()[:, None] @ asarray(b).ravel()[None, :]


def _diagonal_view(matrix: Matrix) -> Matrix:
    """So that `np.einsum("ii->i", K)[:] += 1` changes `K`."""
    line, shape = diag(matrix), matrix.shape
    if line.node != diag(matrix.drop_labels()).node:
        # The ids have picked other elements than those that a write would reach.
        return line

    def write(whole: Expression, new: Expression) -> Expression:
        return with_diagonal(Matrix(whole, shape), Matrix(new, shape[:1])).node

    view = matrix._view.derived(line.node, lambda whole: diag(Matrix(whole, shape)).node, write)
    return Matrix(view, line.shape, line.labels)


class _Term(NamedTuple):
    matrix: Matrix
    letters: str

    def summed_to(self, kept: Container[str]) -> "_Term":
        matrix, letters = self
        if len(letters) == 2 and letters[0] == letters[1]:
            matrix, letters = _diagonal_view(matrix), letters[0]
        if axes := tuple(at for at, letter in enumerate(letters) if letter not in kept):
            matrix = matrix.sum(axes, matrix.dtype)
        return _Term(matrix, "".join(letter for letter in letters if letter in kept))

    def along(self, letters: str) -> Matrix:
        """With an axis for each of those letters."""
        is_in_order = self.letters in letters
        matrix = self.matrix if is_in_order else self.matrix.T
        return matrix[tuple(slice(None) if each in self.letters else None for each in letters)]


def einsum(
    subscripts: str, *operands: Any, dtype: DTypeLike | None = None, optimize: Any = False
) -> Matrix:
    """Sum products over repeated letters, if no step of that needs three dimensions.

    The compiler orders the products, whatever `optimize` says.

    Examples
    --------
    >>> cm.einsum("ij,ij->i", [[1, 2], [3, 4]], [[1, 2], [3, 4]]).compute()
    array([ 5, 25])
    """
    if not isinstance(subscripts, str) or any(np.ndim(each) > 2 for each in operands):
        raise _too_many_dimensions()
    matrices = [asarray(each, dtype) for each in operands]
    try:
        # NumPy, on single elements, gives its own dtype and its own errors.
        common = np.einsum(subscripts, *(np.ones((1,) * m.ndim, m.dtype) for m in matrices)).dtype
    except ValueError as error:
        raise from_numpy(error, user_line()) from None
    *inputs, output = _parsed(subscripts, [matrix.ndim for matrix in matrices])
    pairs = zip(matrices, inputs, strict=True)
    terms = [_Term(matrix.astype(common, copy=False), letters) for matrix, letters in pairs]
    lengths = _lengths(terms)
    if len(output) > 2:
        raise _too_many_dimensions()
    while True:
        terms = [t.summed_to(_others(terms, [at], output)) for at, t in enumerate(terms)]
        if len(terms) == 1:
            return terms[0].along(output)
        terms = _with_best_pair_joined(terms, output, lengths)


def _parsed(subscripts: str, ndims: Sequence[int]) -> list[str]:
    """The letters of each operand and then of the result, with letters in place of dots."""
    given, arrow, output = re.sub(r"\s", "", subscripts).partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[:2]
    parts = list(zip(given.split(","), ndims, strict=True))
    dots = [spare[2 - (ndim - len(part.replace("...", ""))) :] for part, ndim in parts]
    if not arrow:
        counts = Counter(filter(str.isalpha, given))
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    inputs = [part.replace("...", letters) for (part, _), letters in zip(parts, dots, strict=True)]
    return [*inputs, output.replace("...", max(dots, key=len))]


def _lengths(terms: Sequence[_Term]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for matrix, letters in terms:
        for letter, length in zip(letters, matrix.shape, strict=True):
            if (known := lengths.setdefault(letter, length)) != length:
                # NumPy broadcasts a length of 1.
                error = NoLazyFormError if 1 in (known, length) else BadValueError
                raise error(f"{user_line()}: in einsum, {letter} is both {known} and {length} long")
    return lengths


def _others(terms: Sequence[_Term], used: Container[int], output: str) -> str:
    return output + "".join(term.letters for at, term in enumerate(terms) if at not in used)


def _with_best_pair_joined(
    terms: Sequence[_Term], output: str, lengths: Mapping[str, int]
) -> list[_Term]:
    choices = []
    for pair in combinations(range(len(terms)), 2):
        letters = "".join(dict.fromkeys(terms[pair[0]].letters + terms[pair[1]].letters))
        kept = "".join(letter for letter in letters if letter in _others(terms, pair, output))
        if len(kept) <= 2:
            choices.append((math.prod(lengths[letter] for letter in kept), pair, letters, kept))
    if not choices:
        raise _too_many_dimensions()
    _, pair, letters, kept = min(choices)
    first, second = (terms[at] for at in pair)
    shared = "".join(letter for letter in first.letters if letter in second.letters)
    if len(shared) == 1 and shared not in kept:
        left, right = (term.letters.replace(shared, "") for term in (first, second))
        joined = _Term(first.along(left + shared) @ second.along(shared + right), left + right)
    else:
        joined = _Term(first.along(letters) * second.along(letters), letters)
    return [joined, *(term for at, term in enumerate(terms) if at not in pair)]


def _too_many_dimensions() -> NoLazyFormError:
    return NoLazyFormError(f"{user_line()}: this einsum needs more than 2 dimensions")
