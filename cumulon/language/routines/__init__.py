"""NumPy's functions, lazily. Each has the arguments and the meaning of NumPy's of that name."""
