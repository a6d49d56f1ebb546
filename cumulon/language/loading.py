"""`load`: a lazy matrix over a file."""

from cumulon.language.matrix import Matrix
from cumulon.plans.leaves import Input
from cumulon.tiles.files import PathLike, as_path
from cumulon.tiles.formats import open_matrix


def load(path: PathLike, format: str | None = None) -> Matrix:
    """A lazy matrix over a .npy or Matrix Market file."""
    file = as_path(path, "matrix file")
    source = open_matrix(file, format)
    return Matrix.from_leaf(Input(file.name, source), source.shape, source.dtype)
