"""Keeps BLAS to one thread while any run in this process needs it. More would change results."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import threadpoolctl


class _Limit:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limits: dict[object, Any] = {}
        """For each set of libraries that has been limited, in order."""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            # A user limits the libraries that came since the last, and the last one restores all.
            if change > 0 and (libraries := _libraries(len(sys.modules))) not in self._limits:
                _free_control()
                self._limits[libraries] = libraries.limit(limits=1, user_api="blas")
                _free_control()
            while self._limits and not self._users:
                _free_control()
                self._limits.popitem()[1].restore_original_limits()
                _free_control()


@lru_cache(1)
def _libraries(module_count: int) -> Any:
    """Finding them takes longer than a small run. Only an import brings another."""
    return threadpoolctl.ThreadpoolController()


def _free_control() -> None:
    """From threadpoolctl 3.8, only the thread that last set OpenBLAS's limit may set it again."""
    if clear := getattr(threadpoolctl.OpenBLASController, "clear_controlling_thread", None):
        clear(force=True)


one_blas_thread = _Limit()
