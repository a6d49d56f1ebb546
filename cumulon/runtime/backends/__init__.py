"""The kinds of cluster: threads of this process, and Dask."""
