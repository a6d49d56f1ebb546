"""`map_blocks`: for what works row by row, and that the language lacks."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.arrays import as_dtype
from cumulon.language.semantics.labels import AxisLabels
from cumulon.language.sources import MAX_LENGTH
from cumulon.language.user_code.pickling import code_hash, pickled
from cumulon.language.user_code.trial import Trial
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.tilewise import transpose
from cumulon.plans.operators.user_function import MapBlocks, RowForm, Timing
from cumulon.tiles.errors import BadTypeError, BadValueError, CumulonError, warn, whole_number
from cumulon.tiles.sources import check_supported
from cumulon.tiles.sparse import AnyTile, is_sparse

UNTIMED_ENTRY_SECONDS = 1e-8


def map_blocks(
    function: Callable[..., Any],
    *matrices: Any,
    columns: int | None = None,
    dtype: DTypeLike | None = None,
) -> Matrix:
    """Apply your own function to bands of whole rows.

    It is tried and timed at once, on the first rows or on made-up ones. In a run it may be called
    on any band, in several threads and more than once, so each row's result must depend on nothing
    but that row.

    Parameters
    ----------
    function : callable
        Gets a copy of the same band of each matrix, as a NumPy array or, if the matrix is sparse,
        a SciPy CSR array. Returns an array with as many rows.
    *matrices : array_like
        Matrices or vectors of one length.
    columns : int, optional
        Those of the result. By default, as in the trial, where one dimension gives a vector.
    dtype : dtype, optional
        By default, as in the trial.

    Returns
    -------
    Matrix
        With the ids of the rows.

    Examples
    --------
    >>> cm.map_blocks(lambda rows: np.ptp(rows, axis=1), [[1, 5], [4, 2]]).compute()
    array([4, 2])
    """
    origin = user_line()
    if not callable(function) or not matrices:
        raise BadTypeError(f"{origin}: map_blocks takes a function, and then at least one matrix")
    if columns is not None:
        columns = whole_number(f"{origin}: columns", columns, 0, MAX_LENGTH)
    dtype = None if dtype is None else as_dtype(dtype)
    operands, ids = _in_one_order([asarray(matrix) for matrix in matrices], origin)
    exprs = tuple(each.node if each.ndim == 2 else transpose(each.node) for each in operands)
    forms = tuple(RowForm(each.shape[1:], each.dtype, each.node.density) for each in operands)
    sent = pickled(function, origin)
    trial = Trial(sent, exprs, forms, origin)
    try:
        form = _form_of(first := trial.result(trial.first_rows), forms, columns, dtype, origin)
        timing = trial.timing(form)
        if trial.mixes_rows(first):
            warn(
                f"{origin}: the function of map_blocks gives a row another result in another band, "
                "so the output will depend on how a run cuts its bands. Does it need axis=1?"
            )
    except CumulonError as error:
        if not trial.is_made_up:
            raise
        if columns is None or dtype is None:
            advice = "If only the made-up rows of its trial are to blame, give columns= and dtype="
            raise type(error)(f"{error}. {advice}") from error.__cause__
        warn(f"{error}. That was on made-up rows, so the run goes ahead, but its price is a guess")
        form = RowForm((columns,), dtype, None)
        timing = Timing(UNTIMED_ENTRY_SECONDS * sum(each.entries for each in forms), False)
    checksum, label = hashlib.sha256(sent).hexdigest(), getattr(function, "__name__", "function")
    op = MapBlocks(
        checksum, forms, form, sent, code_hash(function, sent), str(label), origin, timing
    )
    length = len(operands[0])
    expr = Expression(op, exprs, (length, form.columns), form.dtype, origin)
    if not form.row_shape:
        return Matrix(transpose(expr), (length,), [ids])
    return Matrix(expr, expr.shape, [ids, None])


def _in_one_order(operands: list[Matrix], origin: str) -> tuple[list[Matrix], AxisLabels]:
    shapes = [each.shape for each in operands]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise BadValueError(
            f"{origin}: map_blocks needs equally many rows in each matrix, not shapes "
            f"{' and '.join(map(str, shapes))}"
        )
    ids: AxisLabels = None
    for at, operand in enumerate(operands):
        operands[at], ids = aligned(operand, 0, ids)
    return operands, ids


def _form_of(
    result: AnyTile, operands: Sequence[RowForm], columns: int | None, dtype: Any, origin: str
) -> RowForm:
    check_supported(
        f"{origin}: what the function of map_blocks returned", result.shape, result.dtype
    )
    row_shape = result.shape[1:] if columns is None else (columns,)
    form = RowForm(row_shape, as_dtype(result.dtype if dtype is None else dtype), None)
    if not (is_sparse(result) and form.row_shape):
        return form
    # As many entries as its operands, whatever the values of the trial gave.
    per_row = sum(each.entries for each in operands)
    return form._replace(density=min(per_row / max(form.columns, 1), 1))
