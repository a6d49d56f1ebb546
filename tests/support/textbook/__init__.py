"""Programs in plain NumPy, as tutorials write them. None of them knows of cumulon."""
