"""NumPy's and pandas' rules, as functions of expressions. `Matrix` is built on them."""
