"""The command group. It turns each error into one message and an exit status."""

import io
import signal
import sys
import warnings
from typing import NoReturn

import click

from cumulon.cli.commands.backtest import backtest
from cumulon.cli.commands.calibrate import calibrate
from cumulon.cli.commands.cloud import cloud
from cumulon.cli.commands.commit import commit
from cumulon.cli.commands.demo import demo
from cumulon.cli.commands.explain import explain
from cumulon.cli.commands.market import market
from cumulon.cli.commands.plan import plan
from cumulon.cli.commands.queue import queue
from cumulon.cli.commands.run import run
from cumulon.cli.help_text import keep_words_whole
from cumulon.tiles.errors import CumulonError, RunError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


@click.group(
    commands=[backtest, calibrate, cloud, commit, demo, explain, market, plan, queue, run],
    context_settings={"max_content_width": 100},
)
@click.version_option(package_name="cumulon")
def cumulon() -> None:
    """Large matrix programs on spot machines, at a known cost and risk.

    Example: cumulon demo
    """


keep_words_whole(cumulon)


def main(arguments: list[str] | None = None) -> NoReturn:
    # SIGTERM and SIGHUP clean up as Ctrl-C does, unless they are ignored, as under nohup.
    for ending in signal.Signals:
        if ending.name in ("SIGTERM", "SIGHUP") and signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        typed = sys.argv[1:] if arguments is None else arguments
        status = cumulon.main(arguments, prog_name="cumulon", standalone_mode=False, obj=typed)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort as abort:
        _say("Interrupted.", abort.__cause__)
        status = INTERRUPTED
    except CumulonError as error:
        _say(f"Error: {error}", error)
        status = FAILED if isinstance(error, RunError) else BAD_INPUT
    except MemoryError as error:
        click.echo(f"Error: out of memory. {error}", err=True)
        status = FAILED
    sys.exit(status or 0)


def _say(message: str, error: BaseException | None) -> None:
    click.echo("\n".join([message, *getattr(error, "__notes__", ())]), err=True)
