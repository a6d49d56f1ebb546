"""Readers of NumPy, Parquet and Zarr files."""
