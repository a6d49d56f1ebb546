"""Lets one task work on several cores. How it cuts its work never depends on their number."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import pairwise
from typing import Any, Protocol, TypeVar

from cumulon.tiles.grid import Tile

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_CORES = 64
"""OpenBLAS has work space for only so many callers."""
BAND_ELEMENTS = 2**20

_CORES = ContextVar("the cores that the task may use", default=1)


class Submit(Protocol):
    def __call__(self, step: Callable[..., Result], /, *arguments: Any) -> Future[Result]: ...


@contextmanager
def using_cores(count: int) -> Iterator[None]:
    token = _CORES.set(min(count, MAX_CORES))
    try:
        yield
    finally:
        _CORES.reset(token)


@contextmanager
def thread_pool() -> Iterator[Submit]:
    """Steps start in the order in which they are submitted, so one may wait for earlier ones."""
    pool = ThreadPoolExecutor(_CORES.get(), "cumulon-core")
    try:
        # The context has NumPy's settings for errors.
        yield lambda step, *arguments: pool.submit(copy_context().run, step, *arguments)
    finally:
        pool.shutdown(cancel_futures=True)


def in_parallel(step: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    items = list(items)
    if len(items) < 2 or _CORES.get() == 1:
        return list(map(step, items))
    with thread_pool() as submit:
        return [future.result() for future in [submit(step, item) for item in items]]


def spans(length: int, most: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*range(0, length, most), length])]


def row_bands(shape: tuple[int, ...], elements: int = BAND_ELEMENTS) -> list[slice]:
    """Each has about so many elements. By default, enough to be worth a thread."""
    return spans(shape[0], max(elements // max(shape[1], 1), 1))


def copy_into(target: Tile, source: Tile) -> None:
    """`target[...] = source`, for matrices of one shape."""

    def copy(band: slice) -> None:
        target[band] = source[band]

    in_parallel(copy, row_bands(target.shape) if _CORES.get() > 1 else [slice(None)])
