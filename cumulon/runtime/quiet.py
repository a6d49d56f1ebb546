"""Keeps one Dask client's logging out of the user's terminal."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client


@contextmanager
def quiet(client: Client) -> Iterator[None]:
    """Dask logs a traceback for every broken call. Here they are routine, and become events.

    Only this client's own thread is silenced, so the user's other clients still speak.
    """

    async def silence_loop() -> int:
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
        return threading.get_ident()

    thread = client.sync(silence_loop)

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return bool(record.thread != thread)

    names = [n for n in logging.root.manager.loggerDict if n.startswith(("distributed", "tornado"))]
    loggers = [logging.getLogger(name) for name in names]
    for logger in loggers:
        logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(from_elsewhere)
