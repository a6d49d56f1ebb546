"""Puts the queue together, and serves it."""

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import uvicorn

from cumulon.service.allowance import Allowance
from cumulon.service.api import make_app
from cumulon.service.config import Config
from cumulon.service.database import open_database
from cumulon.service.engine import Engine
from cumulon.service.intake import Intake
from cumulon.service.records import Records
from cumulon.service.runner import Runner
from cumulon.service.sources import Source
from cumulon.service.users import add_first_user
from cumulon.tiles.errors import BadValueError, RunError

CLOSING_SECONDS = 5


class Serving(NamedTuple):
    url: str
    engine: Engine
    records: Records
    new_token_file: Path | None
    wait: Callable[[], None]
    """Returns only by raising."""


@contextmanager
def serving(
    data: Path,
    allowed: Sequence[str],
    source: Source,
    config: Config,
    host: str = "127.0.0.1",
    port: int = 0,
    database: str | None = None,
) -> Iterator[Serving]:
    intake = Intake(Allowance(allowed, data), source, config.max_nodes)
    with open_database(data, database, serves=True) as sessions, _listener(host, port) as listener:
        is_new, records = add_first_user(sessions, data / "token"), Records(sessions)
        engine = Engine(records, source, config, Runner(intake, data.resolve() / "work"))
        app = make_app(records, engine, intake, source.prices)
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=CLOSING_SECONDS)
        )
        answering = threading.Thread(target=server.run, args=[[listener]], daemon=True)

        def wait() -> None:
            while answering.is_alive() and not engine.stopping.wait(0.5):
                pass
            cause = repr(engine.failure) if engine.failure else "its HTTP server ended"
            raise RunError(f"the queue has stopped, and goes on when it is started again: {cause}")

        address, bound_port = listener.getsockname()[:2]
        url = (
            f"http://[{address}]:{bound_port}"
            if ":" in address
            else f"http://{address}:{bound_port}"
        )
        engine.start()
        answering.start()
        try:
            yield Serving(url, engine, records, data / "token" if is_new else None, wait)
        finally:
            server.should_exit = True
            answering.join()
            engine.stop()


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise BadValueError(f"cannot listen on {host}, port {port}: {error}") from None
