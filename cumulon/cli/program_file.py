"""Turns a program file and its --set values into a Program."""

import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from cumulon.language.needed_values import planning
from cumulon.language.program import Program
from cumulon.tiles.errors import BadValueError, CumulonError
from cumulon.tiles.io.files import reading

_MODULE = "__cumulon_program__"
_PARSERS: dict[str, Callable[[str], Any]] = {
    "bool": click.BOOL,
    "int": int,
    "float": float,
    "str": str,
    "Path": Path,
}


def load_program(path: Path, settings: Sequence[str], is_planning: bool = False) -> Program:
    with planning() if is_planning else nullcontext():
        return _load(path, settings)


def _load(path: Path, settings: Sequence[str]) -> Program:
    with reading(path, "program file"):
        source = path.read_bytes()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    with _users_code(path):
        exec(compile(source, str(path), "exec"), vars(module))
    if not hasattr(module, "program"):
        raise BadValueError(f"the program file {path} does not define `program`")
    program = module.program
    if callable(program):
        arguments = _arguments(path, program, settings)
        with _users_code(path):
            program = program(**arguments)
    elif settings:
        raise BadValueError(f"--set needs a function, and `program` in {path} is not one")
    if not isinstance(program, Program):
        raise BadValueError(
            f"`program` in {path} must be or return a cm.Program, as in cm.Program(Y=A @ B), "
            f"not {type(program).__name__}"
        )
    return program


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Lets the file import its neighbours, sends its prints to stderr, and locates its errors."""
    folder = str(path.resolve().parent)
    # Last, so that a neighbour called random.py cannot replace Python's own.
    sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except CumulonError:
        raise
    except SyntaxError as error:
        place = f"{error.filename or path}:{error.lineno or 1}"
        raise BadValueError(f"{place}: not valid Python: {error.msg}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise BadValueError(
            f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from None
    finally:
        sys.path.remove(folder)


def _arguments(path: Path, function: Callable[..., Any], settings: Sequence[str]) -> dict[str, Any]:
    signature = inspect.signature(function)
    named = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    arguments = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise BadValueError(f"--set takes NAME=VALUE, not {setting!r}")
        if name not in named and not takes_any:
            known = ", ".join(named) or "none"
            raise BadValueError(f"program() in {path} has no argument {name!r}; it takes {known}")
        arguments[name] = _parse(name, text, _type_names(named.get(name)))
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise BadValueError(f"program() in {path} needs --set {name}=VALUE")
    return arguments


def _type_names(parameter: inspect.Parameter | None) -> list[str]:
    """The types to try, from the annotation or else the default."""
    if parameter is not None:
        if parameter.annotation is not parameter.empty:
            written = re.findall(r"\w+", str(parameter.annotation))
            if known := [name for name in _PARSERS if name in written]:
                return known
        if isinstance(parameter.default, Path):
            return ["Path"]
        if (name := type(parameter.default).__name__) in _PARSERS:
            return [name, "float"] if name == "int" else [name]
    return ["int", "float", "str"]


def _parse(name: str, text: str, type_names: list[str]) -> Any:
    for type_name in type_names:
        with suppress(ValueError, click.BadParameter):
            return _PARSERS[type_name](text)
    raise BadValueError(f"--set {name}: {text!r} is not a valid {type_names[0]}")
