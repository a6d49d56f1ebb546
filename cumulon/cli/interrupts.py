"""What `cumulon run` says after Ctrl-C: what was kept, and the command that goes on from there."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

import click

from cumulon.api.kept_work import KeptWork, tracking_kept_work
from cumulon.tiles.units import format_bytes


@contextmanager
def explaining_interrupts() -> Iterator[None]:
    with tracking_kept_work() as kept:
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_advice(kept, click.get_current_context()))
            raise


def _advice(kept: KeptWork, context: click.Context) -> str:
    if kept.outputs:
        files = (f"  {name}: {path}" for name, path in kept.outputs.items())
        return "\n".join(["The run was done, and its outputs are saved:", *files])
    if kept.outputs is not None:
        return "The run was done. Nothing was kept; pass --out DIR to keep the outputs."
    share = kept.share_done
    stopped = "The run had not begun." if share is None else f"The run stopped at {share:.0%}."
    if kept.workdir:
        command = _command(context, *([] if context.params["resume"] else ["--resume"]))
        if kept.tile_bytes == 0:
            text = f"No finished work had been saved yet in {kept.workdir}. Start it again with:"
            return f"{stopped} {text}\n  {command}"
        size = f", {format_bytes(kept.tile_bytes)}," if kept.tile_bytes else ""
        return f"{stopped} Its saved work{size} is kept in {kept.workdir}. Go on with:\n  {command}"
    if share is None:
        return f"{stopped} Nothing was kept."
    if kept.had_workdir:
        return f"{stopped} Nothing was kept, because it had not yet saved any finished work."
    from cumulon.runtime.durable.workdir import workdir_beside

    out = context.params["out"]
    command = _command(context, "--workdir", str(workdir_beside(out)) if out else "cumulon-work")
    return (
        f"{stopped} Nothing was kept, because it had no work directory. With one, a stopped run "
        f"can be resumed:\n  {command}"
    )


def _command(context: click.Context, *flags: str) -> str:
    """The one that was typed, with these flags."""
    arguments: list[str] = context.obj
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return shlex.join(["cumulon", *arguments[:end], *flags, *arguments[end:]])
