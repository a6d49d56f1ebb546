"""What to write in place of a library's function that needs a lazy matrix's values."""

_LOG_TOTAL = "np.logaddexp.reduce(x, axis, keepdims=True)"
_OF_A_LIST = "sum", "mean", "min", "max", "prod", "var", "std", "any", "all"
_LAZY_WAYS = {
    "numpy.c_": "Write np.column_stack([a, b])",
    "numpy.r_": "Write np.hstack([a, b]) for vectors and numbers, or np.vstack for matrices",
    "numpy.digitize": "For rising bins, write np.searchsorted(bins, x, side='right')",
    "numpy.full": "Write np.broadcast_to(value, shape)",
    "numpy.histogram": "Count the results of np.searchsorted with np.bincount",
    "numpy.take": "Call cm.take, which is lazy on a NumPy array too",
    "numpy.tensordot": "Write it with @ or np.einsum",
    "scipy.special.log_softmax": f"Write x - {_LOG_TOTAL}",
    "scipy.special.logsumexp": "Write np.logaddexp.reduce(x, axis)",
    "scipy.special.softmax": f"Write np.exp(x - {_LOG_TOTAL})",
    "scipy.stats.zscore": "Write (x - x.mean(axis=0)) / x.std(axis=0)",
    **{f"numpy.{name}": "Join a list of lazy vectors with np.stack first" for name in _OF_A_LIST},
    **{
        f"scipy.linalg.{name}": f"Call cm.linalg.{name}"
        for name in ("cho_factor", "cho_solve", "inv", "solve", "solve_triangular")
    },
}


def lazy_way(function: str | None, lacks_option: bool) -> str:
    """`function` is None for a conversion that the program itself asks for."""
    if function is None:
        return "Wrap the arrays that it meets in cm.asarray, or apply the code with cm.map_blocks"
    if function in _LAZY_WAYS and not lacks_option:
        return f"{_LAZY_WAYS[function]}. Code that works row by row can go in cm.map_blocks"
    return "If it works row by row, apply it with cm.map_blocks"
