"""Matrix Market files. They have no index, so the driver parses them whole when opened."""

from pathlib import Path

import numpy as np

from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.sources import ArraySource, check_supported

MAX_ENTRIES = 200_000_000


def open_matrix_market(path: Path) -> ArraySource:
    from scipy.io import mminfo, mmread

    rows, columns, entries, *_ = mminfo(path)
    if max(rows, columns, entries) > MAX_ENTRIES:
        raise TooLargeError(
            f"the matrix file {path} is {rows:,} x {columns:,} with {entries:,} entries; the limit "
            f"for Matrix Market is {MAX_ENTRIES:,} of each. Save it as .npy"
        )
    matrix = mmread(path, spmatrix=False)
    check_supported(f"the matrix file {path}", matrix.shape, matrix.dtype)
    return ArraySource(matrix if isinstance(matrix, np.ndarray) else matrix.tocsr())
