"""The environment of the Dask processes that cumulon starts itself."""

SPARE_MEMORY_SHARE = 1 / 8
"""Of a node's memory: how much freed memory it keeps for later tiles."""

_SETTINGS = {
    # Slots give the parallelism; BLAS threads would also change the last bits.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    # Reuse freed tiles' memory. Fresh pages from the kernel cost a tenth of a large multiply.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    # A tile that is sent in shards is copied to join them.
    "DASK_DISTRIBUTED__COMM__SHARD": "1GiB",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False",
    "DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__START": "False",
    "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}
# The dynamic linker, malloc, Python and the imported libraries read these only once.
_START_UP_PREFIXES = (
    *("LD_", "DYLD_", "GLIBC_", "MALLOC_", "LANG", "LC_", "TZ", "HOME", "XDG_", "PYTHON"),
    *("DASK_", "NPY_", "NUMPY_", "SCIPY_", "OMP_", "OPENBLAS_", "MKL_", "VECLIB_"),
)


def process_environment(memory_bytes: float) -> dict[str, str]:
    return _SETTINGS | {"MALLOC_TRIM_THRESHOLD_": str(int(memory_bytes * SPARE_MEMORY_SHARE))}


def read_at_start_up(environment: dict[str, str]) -> dict[str, str]:
    """The variables that it is too late to set in a forked process."""
    return {
        name: value for name, value in environment.items() if name.startswith(_START_UP_PREFIXES)
    }
