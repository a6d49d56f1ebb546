"""The sizes beyond which the formats that the driver holds whole are refused."""

MAX_TEXT_BYTES = 2**30
"""Of Matrix Market, svmlight, edge and triplet text, after unzipping."""

MAX_NPZ_BYTES = 4 * 2**30
"""Of the arrays in a .npz file, after unzipping."""

MAX_ENTRIES = 100_000_000
"""The rows and the columns of a sparse matrix, and the entries of a Matrix Market file."""
