"""Random inputs as real files, so that a run loads them as a user's would."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import random_array, save_npz

import cumulon as cm


class InputFiles:
    """Makes each file once. `divisor` shrinks the number of rows."""

    def __init__(self, folder: Path, divisor: int = 1) -> None:
        self._folder, self._divisor = folder, divisor

    def rows(self, count: int) -> int:
        return count // self._divisor

    def dense(self, *shape: int, dtype: str = "float64") -> cm.Matrix:
        """Uniform between 0 and 1."""
        path = self._folder / f"{'x'.join(map(str, shape))}-{dtype}.npy"
        if not path.exists():
            np.save(path, np.random.default_rng(shape).random(shape).astype(dtype, copy=False))
        return cm.load(path)

    def sparse(self, rows: int, columns: int, row_entries: int) -> cm.Matrix:
        path = self._folder / f"{rows}x{columns}-{row_entries}.npz"
        if not path.exists():
            rng, density = np.random.default_rng(rows), row_entries / columns
            matrix: Any = random_array((rows, columns), density=density, rng=rng, format="csr")
            save_npz(path, matrix, compressed=False)
        return cm.load(path)
