"""The sizes that decide how a file is read, and those beyond which it is refused."""

BLOCK_BYTES = 4 * 2**20
"""The text of a sparse file that is fetched and parsed at a time."""

MAX_HELD_ENTRIES = 2**21
"""Up to this, the driver holds a sparse file's matrix. The nodes parse a larger one."""

MAX_TEXT_BYTES = 2**30
"""Of a Matrix Market output."""

MAX_NPZ_BYTES = 4 * 2**30
"""Of the arrays in a .npz file, after unzipping."""

MAX_ENTRIES = 100_000_000
"""The rows and the columns of a sparse matrix, and the entries of a dense Matrix Market file."""
