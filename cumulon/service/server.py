"""Assembles the queue's parts, and serves it over HTTP."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from cumulon.service.client import is_loopback
from cumulon.service.execution.admission import Admission
from cumulon.service.execution.allowed_paths import AllowedPaths
from cumulon.service.execution.engine import Engine
from cumulon.service.execution.limits import DEFAULT_LIMITS, ServerLimits
from cumulon.service.execution.providers import ClusterProvider
from cumulon.service.execution.runner import Runner
from cumulon.service.scheduling.config import Config
from cumulon.service.storage.data_folder import TOKEN, WORK
from cumulon.service.storage.database import open_database
from cumulon.service.storage.records import Records
from cumulon.service.storage.users import add_first_user
from cumulon.service.web.routes import make_app
from cumulon.tiles.errors import BadValueError, RunError

CLOSING_SECONDS = 5


class RunningServer(NamedTuple):
    url: str
    engine: Engine
    records: Records
    new_token_file: Path | None
    wait: Callable[[], None]
    """Blocks until the server stops, and then raises with the cause."""


@contextmanager
def serving(
    data: Path,
    allowed: Sequence[str],
    provider: ClusterProvider,
    config: Config,
    host: str = "127.0.0.1",
    port: int = 0,
    database: str | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    limits: ServerLimits = DEFAULT_LIMITS,
    allow_code: bool = False,
) -> Iterator[RunningServer]:
    tls = _tls_settings(host, tls_cert, tls_key)
    admission = Admission(AllowedPaths(allowed, data), provider, config.max_nodes, allow_code)
    with open_database(data, database, serves=True) as sessions, _listener(host, port) as listener:
        is_new, records = add_first_user(sessions, data / TOKEN), Records(sessions)
        runner = Runner(admission, records, data.resolve() / WORK, limits.seconds_without_workdir)
        engine = Engine(records, provider, config, runner, limits.unfinished_jobs_per_user)
        app = make_app(records, engine, admission, provider.prices, limits)
        settings = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=CLOSING_SECONDS, **tls
        )
        server = uvicorn.Server(settings)
        http_thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)

        def wait() -> None:
            while http_thread.is_alive() and not engine.stopping.wait(0.5):
                pass
            cause = repr(engine.failure) if engine.failure else "its HTTP server ended"
            raise RunError(f"the queue has stopped, and goes on when it is started again: {cause}")

        address, bound_port = listener.getsockname()[:2]
        scheme, address = "https" if tls else "http", f"[{address}]" if ":" in address else address
        url = f"{scheme}://{address}:{bound_port}"
        engine.start()
        http_thread.start()
        try:
            yield RunningServer(url, engine, records, data / TOKEN if is_new else None, wait)
        finally:
            server.should_exit = True
            http_thread.join()
            engine.stop()


def _tls_settings(host: str, cert: Path | None, key: Path | None) -> dict[str, Any]:
    """TLS options for uvicorn. Without TLS, tokens must not leave this computer."""
    if cert is None:
        if key is not None:
            raise BadValueError("--tls-key needs --tls-cert")
        if not is_loopback(host):
            raise BadValueError(
                f"on {host or 'every address'}, tokens would cross the network in clear. Give "
                "--tls-cert and --tls-key, or serve on 127.0.0.1 behind a TLS proxy"
            )
        return {}
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise BadValueError(
            f"cannot use the TLS certificate {cert} with the key {key or cert}: {error}. Both must "
            "be PEM files, and the key must have no password"
        ) from None
    return {"ssl_certfile": cert, "ssl_keyfile": key}


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise BadValueError(f"cannot listen on {host}, port {port}: {error}") from None
