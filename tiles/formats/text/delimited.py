"""CSV and TSV files. Opening streams through one to check and index it."""

import numpy as np
import pyarrow.compute as pc

from cumulon.tiles.formats.conventions import EMPTY_CSV_PATTERN
from cumulon.tiles.formats.opened import OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.csv_ids import MAX_HELD_ID_BYTES, IdScan
from cumulon.tiles.formats.text.csv_layout import find_csv_layout
from cumulon.tiles.formats.text.csv_source import MARKS_PER_FILE, CsvSource, split_cells
from cumulon.tiles.formats.text.number_style import NumberStyle, missing_cells_warning, trimmed
from cumulon.tiles.formats.text.rows import INDEX_NAME, SAMPLE_CHARS
from cumulon.tiles.formats.text.streams import BLOCK_CHARS, open_text, read_block
from cumulon.tiles.io.locations import Location


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, lambda file: _open_csv(file, options, MAX_HELD_ID_BYTES / len(files)))


def _open_csv(file: Location, options: Options, held_id_bytes: float) -> OpenedMatrix:
    with open_text(file, options.encoding, options.skip_rows or 0) as stream:
        sample = read_block(stream, SAMPLE_CHARS)
        # However wide the rows are, the sample needs a few of them.
        sample += "".join(read_block(stream, 0) for _ in range(8 - sample.count("\n")))
    if (empty := EMPTY_CSV_PATTERN.fullmatch(sample)) and "0" in empty.groups():
        rows, columns = map(int, empty.groups())
        layout = Layout(file, ",", NumberStyle(), columns, range(columns))
        cuts = np.array([0, rows])
        return OpenedMatrix(CsvSource(file, layout, (0, 0), cuts, (rows, columns)))
    return _scan(file, sample, options, held_id_bytes)


def _scan(file: Location, sample: str, options: Options, held_id_bytes: float) -> OpenedMatrix:
    """One pass over a file, so that a bad cell is found before a run pays for machines."""
    layout, empty_columns = find_csv_layout(file, sample, options)
    line, rows, missing_cells = layout.first_line, 0, 0
    ids, id_column = IdScan(options.index_col is not None, held_id_bytes), layout.id_column
    with open_text(file, options.encoding, line - 1) as stream:
        marks, row_cuts, unmarked_chars = [stream.tell()], [0], 0
        while text := read_block(stream, BLOCK_CHARS):
            cells = split_cells(text, layout, options.keep_empty_rows, line)
            missing_cells += cells.numbers(layout.positions)[1]
            rows += cells.row_count
            if empty_columns:
                filled = pc.not_equal(trimmed(cells.take(empty_columns)), "")
                if (cell := pc.index(filled, True).as_py()) >= 0:
                    raise cells.error(empty_columns, cell, "a value in a column that starts empty")
            if id_column is not None:
                if layout.names:
                    cells.refuse_repeated_header([id_column, *layout.positions])
                ids.add(cells)
            line, unmarked_chars = line + text.count("\n"), unmarked_chars + len(text)
            if unmarked_chars * MARKS_PER_FILE >= file.size_bytes:
                marks.append(stream.tell())
                row_cuts.append(rows)
                unmarked_chars = 0
        if unmarked_chars or len(marks) == 1:
            marks.append(stream.tell())
            row_cuts.append(rows)
    source = CsvSource(
        file,
        layout._replace(names=None),  # Nodes do not need them, and they may be many.
        tuple(marks),
        np.array(row_cuts),
        (rows, len(layout.positions)),
        options.encoding,
        options.keep_empty_rows,
    )
    warnings = [missing_cells_warning(file, missing_cells)] if missing_cells else []
    if empty_columns and not layout.names:
        warnings.append(
            f"the matrix file {file} has no values in the columns {listed(empty_columns)}, left "
            "out; columns=slice(None) reads them as NaN"
        )
    warnings += ids.warnings(file)
    names = np.array(layout.names, object)[list(layout.positions)] if layout.names else None
    if id_column is None:
        return OpenedMatrix(source, None, names, tuple(warnings))
    name = layout.names[id_column] if layout.names else ""
    row_labels = ids.finish(source, None if INDEX_NAME.fullmatch(name) else name)
    return OpenedMatrix(source, row_labels, names, tuple(warnings))
