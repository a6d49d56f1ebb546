"""Users and their tokens. A token is random and long, so a plain hash of it is enough."""

import hashlib
import secrets
from pathlib import Path

from sqlalchemy import select

from cumulon.service.storage.database import Sessions
from cumulon.service.storage.tables import User
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import replacing

FIRST_USER = "admin"
MAX_NAME_LENGTH = 100


def add_first_user(sessions: Sessions, token_file: Path) -> bool:
    """Returns whether it added one. The file is written first, so a crash locks nobody out."""
    with sessions.begin() as session:
        if session.scalars(select(User)).first():
            return False
        with replacing(token_file) as draft:
            draft.touch(0o600)
            draft.write_text(token := secrets.token_urlsafe(32), encoding="ascii")
        session.add(User(name=FIRST_USER, token_hash=_hash(token)))
    return True


def give_token(sessions: Sessions, name: str) -> str:
    """Returns a new token, which adds the user or replaces their earlier token."""
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise BadValueError(f"a user's name has 1 to {MAX_NAME_LENGTH} printable characters")
    with sessions.begin() as session:
        user = session.scalar(select(User).filter_by(name=name)) or User(name=name)
        user.token_hash = _hash(token := secrets.token_urlsafe(32))
        session.add(user)
    return token


def remove_user(sessions: Sessions, name: str) -> None:
    with sessions.begin() as session:
        if (user := session.scalar(select(User).filter_by(name=name))) is None:
            raise BadValueError(f"there is no user {name!r}")
        user.token_hash = None


def may_cancel(user: User, owner: str) -> bool:
    """The first user runs the server, and may cancel anyone's job."""
    return user.name in (owner, FIRST_USER)


def user_with(sessions: Sessions, token: str) -> User | None:
    with sessions() as session:
        return session.scalar(select(User).filter_by(token_hash=_hash(token)))


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
