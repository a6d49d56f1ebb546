"""Pickles a function for nodes that have the installed packages, but none of the user's files."""

import hashlib
import io
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from cumulon.language.matrix import Matrix
from cumulon.tiles.errors import BadTypeError

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_LOCK = threading.Lock()


def pickled(function: Any, origin: str) -> bytes:
    """With the values that its variables have now."""
    try:
        try:
            return _dump_with(function, _is_own)
        except _LazyMatrixError:
            raise
        except Exception:
            # One of the user's modules may hold what cannot be pickled, and be on the nodes too.
            return _dump_with(function, _is_script)
    except Exception as error:
        raise BadTypeError(
            f"{origin}: the function of map_blocks cannot be sent to the nodes: {error}"
        ) from None


def code_hash(function: Any, sent: bytes) -> str:
    """Of its code, the user's other code that it names, and the values that they use. A pickle
    may differ from process to process, so `sent` stands in only if that fails, as on a cycle."""
    with suppress(Exception):
        sent = _dump(_Describer, function)
    return hashlib.sha256(sent).hexdigest()[:32]


class _LazyMatrixError(Exception):
    pass


class _Sender(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Matrix):
            raise _LazyMatrixError("it uses a lazy matrix. Make that an operand, or compute it")
        return super().reducer_override(value)


class _Describer(_Sender):
    """Leaves out paths, line numbers, the order of sets, and which equal values are one object."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast, self._seen = True, set[int]()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(_dump(_Describer, item) for item in value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
        if isinstance(value, ModuleType):
            home: ModuleType | None = value
        elif isinstance(value, FunctionType | type):
            home = sys.modules.get(value.__module__)
        else:
            return None
        if home and not _is_own(home) and "<" not in getattr(value, "__qualname__", ""):
            return home.__name__, getattr(value, "__qualname__", "")
        if id(value) in self._seen:
            return [value.__name__]
        self._seen.add(id(value))
        return _parts(value)


def _parts(value: FunctionType | type | ModuleType) -> list[Any]:
    if isinstance(value, FunctionType):
        names = [name for name in _names(value.__code__) if name in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__[name] for name in names]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    members = [
        (name, member)
        for name, member in vars(value).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    ]
    return [getattr(value, "__bases__", ()), members]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _dump(kind: type[_Sender], value: Any) -> bytes:
    kind(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _is_script(module: ModuleType) -> bool:
    """Or a notebook, or a program file: no node can import it."""
    return module.__name__ in ("__main__", "__cumulon_program__")


def _is_own(module: ModuleType) -> bool:
    """A script, or a Python file that is not installed."""
    file = vars(module).get("__file__")
    is_source = isinstance(file, str) and file.endswith(".py") and not file.startswith(_INSTALLED)
    return _is_script(module) or (is_source and module.__name__.partition(".")[0] != "cumulon")


def _dump_with(function: Any, is_sent: Callable[[ModuleType], bool]) -> bytes:
    """What it uses of those modules is pickled as code, and not by name."""
    with _LOCK:
        chosen = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in sys.modules.copy().items()
            if type(module) is ModuleType and vars(module).get("__name__") == name
            if name not in chosen and is_sent(module)
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return _dump(_Sender, function)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
