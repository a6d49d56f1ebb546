"""The server's own folder, which only its owner may read."""

import stat
from pathlib import Path

from cumulon.tiles.errors import FileError
from cumulon.tiles.io.files import writing

TOKEN, DATABASE, LOCK, WORK = "token", "queue.db", "server.lock", "work"
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(data: Path) -> None:
    """Make the folder, or restrict an existing one. A folder with other files keeps its mode."""
    with writing(data):
        data.mkdir(0o700, parents=True, exist_ok=True)
        inside = list(data.iterdir())
        # SQLite's journal and other side files have the database's name and a suffix.
        own = [p for p in inside if p.name in (TOKEN, LOCK, WORK) or p.name.startswith(DATABASE)]
        mode = data.stat().st_mode
        if len(own) == len(inside) and not mode & stat.S_ISVTX:
            own.append(data)
        elif mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise FileError(
                f"other users can write in {data}, so they could replace the queue's database. "
                "Give --data a folder of its own"
            )
        for path in own:
            if (mode := path.stat().st_mode) & _OTHERS:
                path.chmod(stat.S_IMODE(mode) & ~_OTHERS)
