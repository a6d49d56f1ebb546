"""The flags and the output that all experiments share."""

import json
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy  # noqa: F401  It loads the BLAS that `hardware` names.
import psutil
from threadpoolctl import threadpool_info

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
"""Real histories, which are not part of the project."""


def experiment(measure: Callable[[bool], dict[str, Any]]) -> click.Command:
    """Make a command of `measure(quick)`, which returns its figures."""

    @click.command(help=measure.__doc__)
    @click.option("--quick", is_flag=True, help="A small size, to check that it runs.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
    def command(quick: bool, as_json: bool) -> None:
        report({"hardware": hardware()} | measure(quick), as_json)

    return command


def report(figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(figures, indent=2))
        return
    for name, value in figures.items():
        click.echo(f"{name}: {f'{value:.4g}' if isinstance(value, float) else value}")


def hardware() -> str:
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    blas = libraries[0] if libraries else {}
    return (
        f"{psutil.cpu_count()} cores, {_processor()}, "
        f"{blas.get('internal_api', 'unknown BLAS')} {blas.get('architecture', '')}"
    )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search("model name.*: (.*)", cpuinfo.read_text("utf-8") if cpuinfo.exists() else "")
    return match[1] if match else platform.machine()
