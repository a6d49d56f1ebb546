"""Edge lists: entry (i, j) of a square matrix is the edge from i to j."""

from cumulon.tiles.formats.opened import OpenedMatrix
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.pair_matrix import index_ids, matrix_of_pairs
from cumulon.tiles.formats.text.pairs import Pairs
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import tally
from cumulon.tiles.units import format_count


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    pairs = Pairs(location, files, options, needs_values=False)
    positions, nodes, labels = index_ids(pairs, (0, 1))
    sources, targets = positions.reshape(2, -1)
    duplicates = options.duplicates or (None if pairs.has_values else "last")
    matrix = matrix_of_pairs(pairs, sources, targets, (nodes, nodes), duplicates)
    warnings = pairs.warnings
    if options.duplicates is None and (repeats := len(sources) - matrix.nnz):
        warnings.append(
            f"the matrix file {location} has {format_count(repeats, 'repeated edge')}, counted "
            "once; duplicates='sum' adds them up"
        )
    if gaps := nodes - len(tally(positions, nodes)[0]):
        warnings.append(
            f"the ids in the matrix file {location} have gaps: {gaps:,} of the {nodes:,} from 0 to "
            f"{nodes - 1:,} have no edge. relabel=True closes the gaps"
        )
    return OpenedMatrix(ArraySource(matrix), labels, labels, tuple(warnings))
