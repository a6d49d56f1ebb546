"""What users write against is kept for good. A line of the fixture may be added, never changed."""

import inspect

import click

import cumulon as cm
from cumulon.cli.main import cumulon
from tests.support import FIXTURES


def commands(command=cumulon, name="cumulon"):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def names():
    for module in (cm, cm.linalg, cm.random, cm.algorithms):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__.split('.')[-1]}.{name}"
            is_made_by_users = name in (
                "LocalCluster",
                "EC2Cluster",
                "Program",
                "Replay",
                "Machine",
            )
            if inspect.isfunction(value) or is_made_by_users:
                yield f"{full_name}({', '.join(inspect.signature(value).parameters)})"
            else:
                yield full_name


def interface():
    yield from names()
    for name, command in commands():
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        yield " ".join([name, *sorted(flags)])


def test_the_names_arguments_and_flags_are_the_pinned_ones():
    assert sorted(interface()) == (FIXTURES / "interface.txt").read_text().splitlines()


def test_every_command_has_an_example_in_its_help():
    for name, command in commands():
        text = " ".join(command.get_help(click.Context(command)).split())
        assert f"Example: {name}" in text or name == "cumulon"
