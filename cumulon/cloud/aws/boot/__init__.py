"""What a new instance runs before Dask."""
