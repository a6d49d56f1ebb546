"""Fits that are a loop of one pass over the data and one step on a node.

Their operators, in `plans/operators/estimators/`, pack all that they find into one matrix.
"""

from collections.abc import Callable, Sequence

from cumulon.language.building import apply_operator
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import zeros
from cumulon.plans.operators.estimators import gram_fits
from cumulon.plans.operators.estimators.moments import SAMPLE_ROWS
from cumulon.plans.operators.estimators.packing import Packing
from cumulon.plans.operators.row_passes import Shaped

MAX_NARROW_COLUMNS = 1024
"""Each task of a pass makes a whole Gram matrix. Beyond this width, tasks rather share its tiles,
and separate passes add little to its cost."""


def is_narrow(columns: int) -> bool:
    return columns <= MAX_NARROW_COLUMNS


def call(op: Shaped, *operands: Matrix) -> Matrix:
    """A vector counts as a row."""
    return apply_operator(op, op.shapes(*(each.node.shape for each in operands))[-1], *operands)


def sample_rows(X: Matrix, place: float = 0.5, rows: int = SAMPLE_ROWS) -> Matrix:
    """Consecutive rows around that share of the way down."""
    start = max(int(place * len(X)) - rows // 2, 0)
    return X[start : start + rows]


def repeat_passes(
    row_pass: Callable[[Matrix], Matrix],
    step: Shaped,
    start: Matrix,
    packing: Packing,
    limits: tuple[int, int],
) -> Matrix:
    """The first state that `is_done`. `limits` are the most passes and the expected ones."""
    end: Matrix = iterate(
        lambda state: call(step, state, row_pass(state)),
        start,
        limits[0],
        lambda _, new: new[packing.places["is_done"]] > 0,
        limits[1],
    ).state
    return end


def fit_by_gram(
    tall: Sequence[Matrix], step: gram_fits.GramStep, centres: bool = True
) -> Callable[[str], Matrix]:
    """`tall` is X, and any targets. The result picks a field of the last state."""
    packing = gram_fits.fit_state(sum(matrix.shape[1] for matrix in tall))
    op = gram_fits.GramPassWithTargets() if tall[1:] else gram_fits.GramPass()
    start = zeros(packing.shape)
    if centres:
        start = call(gram_fits.StartGramFit(), *map(sample_rows, tall))
    limits = int(gram_fits.MAX_PASSES), 1
    end = repeat_passes(lambda state: call(op, *tall, state), step, start, packing, limits)
    return packing.fields(end)
