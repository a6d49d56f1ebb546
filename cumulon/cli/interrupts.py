"""What `cumulon run` does when its run does not finish: it says what was kept, and reports."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cumulon.api.kept_work import KeptWork, kept_work, tracking_kept_work

if TYPE_CHECKING:
    from cumulon.api.report_file import ReportRequest


@contextmanager
def explaining_interrupts() -> Iterator[None]:
    with tracking_kept_work() as kept:
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_advice(kept, click.get_current_context()))
            raise


@contextmanager
def reporting_stops(report: "ReportRequest | None", options: dict[str, Any]) -> Iterator[None]:
    """Goes around the cluster's whole life. A run that was refused leaves an earlier report."""
    try:
        yield
    except BaseException as error:
        kept = kept_work()
        if report and (kept.describe or kept.bill):
            # Not even another Ctrl-C may take the place of the run's own error.
            with suppress(BaseException):
                click.echo(_save_report(kept, error, report, options), err=True)
        raise


def _save_report(
    kept: KeptWork, error: BaseException, report: "ReportRequest", options: dict[str, Any]
) -> str:
    if kept.has_living_nodes:
        return "There is no report, because ending the rented nodes comes first."
    from cumulon.api.report_file import save_page
    from cumulon.api.stop_report import stop_page

    return save_page(partial(stop_page, kept, error, report, options), report.path)


def _advice(kept: KeptWork, context: click.Context) -> str:
    if kept.outputs:
        files = (f"  {name}: {path}" for name, path in kept.outputs.items())
        return "\n".join(["The run was done, and its outputs are saved:", *files])
    if kept.outputs is not None:
        return "The run was done. Nothing was kept; pass --out DIR to keep the outputs."
    share = kept.share_done
    stopped = "The run had not begun." if share is None else f"The run stopped at {share:.0%}."
    text, command = kept.advice(context.obj, context.params["out"])
    return f"{stopped} {text}\n  {command}" if command else f"{stopped} {text}"
