"""Triplets: a row, a column and a value on each line."""

from cumulon.tiles.formats.opened import OpenedMatrix
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.pair_matrix import index_ids, matrix_of_pairs
from cumulon.tiles.formats.text.pairs import Pairs
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    pairs = Pairs(location, files, options, needs_values=True)
    rows, height, row_labels = index_ids(pairs, (0,))
    columns, width, column_labels = index_ids(pairs, (1,))
    matrix = matrix_of_pairs(pairs, rows, columns, (height, width), options.duplicates)
    return OpenedMatrix(ArraySource(matrix), row_labels, column_labels, tuple(pairs.warnings))
