"""`load`: a lazy matrix over a file."""

import warnings
from collections.abc import Mapping
from typing import Any

from cumulon.language.matrix import Matrix
from cumulon.language.semantics.labels import Labels, LoadedIds, labels_of
from cumulon.plans.ir.leaves import Input, Loading
from cumulon.tiles.formats import open_matrix
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.opened import OpenedMatrix
from cumulon.tiles.formats.options import Columns, Options
from cumulon.tiles.formats.watched import WatchedFiles, WatchedSource
from cumulon.tiles.ids import ArrayIds, IdColumn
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
    index_col: str | int | None = None,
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
        "npy", "npz", "mtx", "csv", "tsv", "parquet", "zarr", "svmlight", "edges", "triplets" or
        "parts". By default the extension decides.
    storage_options : mapping, optional
        Passed to fsspec, for a URL.
    columns : sequence or slice, optional
        The columns to read, by name or position.
    index_col : str, int or False, optional
        The column of a Parquet or CSV file that holds the rows' ids, which become `row_labels`.
        By default it is the index that pandas wrote, if any. False gives no ids.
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
        index_col=index_col,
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
    matrix.labels = tuple(_labels(opened, loading, axis) for axis in range(matrix.ndim))
    return matrix


def _labels(opened: OpenedMatrix, loading: Loading, axis: int) -> Labels | None:
    source, files = opened.source, None
    if (ids := opened.column_labels if axis else opened.row_labels) is None:
        return None
    if isinstance(source, WatchedSource):
        files = WatchedFiles(files=source.files, version=source.version)
    column = LoadedIds(ids if isinstance(ids, IdColumn) else ArrayIds(ids), loading, axis, files)
    # A column that was asked for holds ids, even if they go 0, 1, 2.
    is_asked_for = axis == 0 and "index_col" in loading.options
    return labels_of(column, of_table=source.density is None and not is_asked_for)
