"""What users write against is kept for good: see docs/interface.md."""

import dataclasses
import inspect
import re

import click

import cumulon as cm
from cumulon.api.problem import PlanOptions
from cumulon.cli.main import cumulon
from cumulon.service.web.routes import make_app
from tests.support.helpers import FIXTURES, ROOT

MODULES = cm, cm.linalg, cm.random, cm.algorithms
MADE_BY_USERS = cm.LocalCluster, cm.EC2Cluster, cm.Program, cm.Replay, cm.Machine, cm.PricePaths


def commands(command=cumulon, name="cumulon"):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def arguments_of(function):
    """With their order, kinds and defaults."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def names():
    for module in MODULES:
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__.split('.')[-1]}.{name}"
            if inspect.isfunction(value) or value in MADE_BY_USERS:
                yield full_name + arguments_of(value)
            else:
                yield " ".join([full_name, *getattr(value, "_fields", ())])


def members():
    """Those that the manual lists. One that is set on the instance shows as its name."""
    page = (ROOT / "docs" / "interface.md").read_text("utf-8")
    for name, listed in re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", page, re.M):
        kind = getattr(cm, name)
        known = {*dir(kind), *re.findall(r"self\.(\w+)", inspect.getsource(kind))}
        known |= (
            {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
        )
        for member in re.findall(r"`(\w+)`", listed):
            assert member in known, (name, member)
            value = getattr(kind, member, None)
            yield f"{name}.{member}" + (arguments_of(value) if callable(value) else "")


def interface():
    yield from names()
    yield from members()
    yield "keywords of optimize and backtest" + arguments_of(PlanOptions)
    yield " ".join(["Plan:", *(field.name for field in dataclasses.fields(cm.Plan))])
    for name, command in commands():
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        yield " ".join([name, *sorted(flags)])
    for route in make_app(None, None, None, "").routes:
        yield " ".join([*route.methods, route.path])


def test_the_names_arguments_flags_and_routes_are_the_pinned_ones():
    assert sorted(interface()) == (FIXTURES / "interface.txt").read_text().splitlines()


def test_the_manual_has_every_public_name():
    manual = " ".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", manual))))
    assert {name for module in MODULES for name in module.__all__} <= words


def test_every_command_has_an_example_in_its_help():
    for name, command in commands():
        text = " ".join(command.get_help(click.Context(command)).split())
        assert f"Example: {name}" in text
        assert "{}" not in text
