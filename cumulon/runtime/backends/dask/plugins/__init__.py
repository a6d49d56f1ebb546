"""The code that runs inside Dask's scheduler and workers."""
