"""The flags and the output that all experiments share."""

import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import psutil
from threadpoolctl import threadpool_info

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
"""Real histories, which are not part of the project."""


def experiment(measure: Callable[[bool], dict[str, Any]]) -> click.Command:
    """Make a command of `measure(quick)`, which returns its figures."""

    @click.command(help=measure.__doc__)
    @click.option("--quick", is_flag=True, help="A small size, to check that it runs.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
    def command(quick: bool, as_json: bool) -> None:
        figures = measure(quick)
        if as_json:
            click.echo(json.dumps(figures, indent=2))
            return
        for name, value in figures.items():
            click.echo(f"{name}: {f'{value:.4g}' if isinstance(value, float) else value}")

    return command


def hardware() -> str:
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    blas = libraries[0] if libraries else {}
    return (
        f"{psutil.cpu_count()} cores, {platform.machine()}, "
        f"{blas.get('internal_api', 'unknown BLAS')} {blas.get('architecture', '')}"
    )


def peak_resident_mib(pid: int | str = "self") -> int:
    """The most memory that a process has had so far. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024
