"""Opens the queue's database at its newest version, and keeps a second server off it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout
from sqlalchemy import URL, Engine, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.orm import Session, sessionmaker

from cumulon.service.storage.data_folder import DATABASE, LOCK, make_private
from cumulon.tiles.errors import BadValueError, RunError

BUSY_SECONDS = 60
LOCK_SECONDS = 5
"""PostgreSQL may take a moment to see that the last server was killed."""
_SERVER_LOCK = 0x63756D75

Sessions = sessionmaker[Session]


@contextmanager
def open_database(
    data: Path, url: str | None, serves: bool, lock_seconds: float = LOCK_SECONDS
) -> Iterator[Sessions]:
    """Without a URL it is SQLite, in `data`."""
    make_private(data)
    engine = _engine(data, url)
    with ExitStack() as cleanup:
        cleanup.callback(engine.dispose)
        try:
            if serves:
                _lock_for_server(data, engine, cleanup, lock_seconds)
            with engine.begin() as connection:
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", "cumulon.service.storage:migrations")
                command.upgrade(config, "head")
        except CommandError as error:
            raise BadValueError(
                f"the database is of a newer cumulon, or not ours: {error}"
            ) from None
        except SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            raise RunError(f"cannot open the database {_shown(engine)}: {cause}") from None
        yield sessionmaker(engine, expire_on_commit=False)


def _engine(data: Path, url: str | None) -> Engine:
    if url is None:
        if not (data / DATABASE).exists():
            # SQLite gives its side files the same mode.
            (data / DATABASE).touch(0o600)
        file = URL.create("sqlite", database=str(data / DATABASE))
        engine = create_engine(
            file, connect_args={"timeout": BUSY_SECONDS, "isolation_level": None}
        )
        # Left to itself, sqlite3 would run a migration outside a transaction.
        event.listen(engine, "begin", _begin_at_once)
        return engine
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("postgresql", "postgres"):
        raise BadValueError("the database's URL is like postgresql://user:password@host/name")
    return create_engine(parsed.set(drivername="postgresql+psycopg"), pool_pre_ping=True)


def _shown(engine: Engine) -> str:
    return str(engine.url.difference_update_query(["password", "sslpassword"]))


def _begin_at_once(connection: Any) -> None:
    """Takes the write lock up front: upgrading a read lock can fail instead of waiting."""
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def _lock_for_server(data: Path, engine: Engine, cleanup: ExitStack, lock_seconds: float) -> None:
    try:
        cleanup.enter_context(FileLock(data / LOCK, timeout=0, mode=0o600))
    except Timeout:
        raise BadValueError(f"another server is using {data}") from None
    if engine.dialect.name == "postgresql":
        connection = cleanup.enter_context(engine.connect())
        connection.execute(text(f"SET lock_timeout = '{lock_seconds}s'"))
        try:
            connection.execute(text(f"SELECT pg_advisory_lock({_SERVER_LOCK})"))
        except SQLAlchemyError:
            raise BadValueError(f"another server is using the database {_shown(engine)}") from None
        connection.commit()
