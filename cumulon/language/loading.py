"""`load`: a lazy matrix over a file."""

import warnings
from collections.abc import Mapping
from typing import Any

from cumulon.language.matrix import Matrix
from cumulon.language.semantics.labels import labels_of
from cumulon.plans.ir.leaves import Input, Loading
from cumulon.tiles.formats import open_matrix
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.options import Columns, Options
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.io.locations import is_url, locate
from cumulon.tiles.outputs.output_folder import finish_killed_commits
from cumulon.tiles.sources import ArraySource

_MAX_WARNINGS = 5


def load(
    path: PathLike,
    format: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    columns: Columns | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    skip_rows: int | None = None,
    keep_empty_rows: bool | None = None,
    encoding: str | None = None,
    relabel: bool | None = None,
    duplicates: str | None = None,
    zero_based: bool | None = None,
    n_features: int | None = None,
    array: str | None = None,
) -> Matrix:
    """A lazy matrix over a file, folder, glob or fsspec URL. Several files are stacked by rows.

    An option that the format does not take is an error; docs/files.md has the details. So is a file
    that can be read in two ways, or that has a whole number which the matrix's dtype would change.

    Parameters
    ----------
    path : str or os.PathLike
        Where the data is.
    format : str, optional
        "npy", "npz", "mtx", "csv", "tsv", "parquet", "zarr", "svmlight", "edges" or "triplets".
        By default the extension decides.
    storage_options : mapping, optional
        Passed to fsspec, for a URL.
    columns : sequence or slice, optional
        The columns to read, by name or position.
    header : bool, optional
        Whether the first row of a text file holds names.
    delimiter, decimal, thousands, encoding : str, optional
        How a text file is written.
    skip_rows : int, optional
        The lines to skip at the start.
    keep_empty_rows : bool, optional
        Whether a table's empty rows become rows of NaN.
    relabel : bool, optional
        Whether to number the ids of edges or triplets from 0, and keep them as labels.
    duplicates : str, optional
        What to do with entries that repeat a position.
    zero_based : bool, optional
        Whether the file's indices start at 0.
    n_features : int, optional
        The number of features of an SVMlight file.
    array : str, optional
        Which array to read, from a file that holds several.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> np.save("ones.npy", np.ones((3, 2)))
    >>> cm.load("ones.npy").sum(axis=0).compute()
    array([3., 3.])
    """
    options = Options(
        columns=columns,
        header=header,
        delimiter=delimiter,
        decimal=decimal,
        thousands=thousands,
        skip_rows=skip_rows,
        keep_empty_rows=keep_empty_rows,
        encoding=encoding,
        relabel=relabel,
        duplicates=duplicates,
        zero_based=zero_based,
        n_features=n_features,
        array=array,
    )
    location = locate(path, storage_options)
    finish_killed_commits(location)
    opened = open_matrix(location, format, options)
    for warning in opened.warnings[:_MAX_WARNINGS]:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    if (more := len(opened.warnings) - _MAX_WARNINGS) > 0:
        warnings.warn(f"{location}: {more:,} more warnings", RuntimeWarning, stacklevel=2)
    source = opened.source
    assert isinstance(source, ArraySource | WatchedSource | EntrySource)
    loading = Loading(
        location.shown if is_url(path) else location.path,
        None if format is None else str(format),
        {name: value for name, value in vars(options).items() if value is not None},
        bool(storage_options) or (is_url(path) and location.shown != path),
    )
    leaf = Input(location.name, source, loading=loading)
    matrix = Matrix.from_leaf(leaf, source.shape, source.dtype)
    both = opened.row_labels, opened.column_labels
    matrix.labels = tuple(labels_of(ids, source.density is None) for ids in both[: matrix.ndim])
    return matrix
