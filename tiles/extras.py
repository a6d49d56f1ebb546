"""The optional parts of an install."""

from importlib.util import find_spec

from cumulon.tiles.errors import BadValueError


def require_extra(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise BadValueError(f"this needs {', '.join(missing)}: pip install 'cumulon[{extra}]'")
