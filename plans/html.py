"""The two HTML fragments from which a plan, a program and a recommendation show themselves.

Styles are inline and text takes the page's colour, since a notebook may strip style sheets and
may be dark. All text is escaped here.
"""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

MAX_DRAWN_JOBS = 40
ROW_PIXELS = 24


class DrawnJob(NamedTuple):
    label: str
    reads: Sequence[int]
    """The numbers of the jobs whose outputs it reads."""
    is_synced: bool


def facts_table(facts: Iterable[tuple[str, str]]) -> str:
    rows = "".join(
        f'<tr><th style="text-align: left">{escape(name)}</th>'
        f'<td style="text-align: left">{escape(value)}</td></tr>'
        for name, value in facts
    )
    return f"<table>{rows}</table>"


def job_graph(jobs: Sequence[DrawnJob], total_jobs: int) -> str:
    """A row for each of a program's first jobs, with an arc to each job that it reads."""
    shapes = []
    for number, job in enumerate(jobs, 1):
        y = ROW_PIXELS * number - 10
        for read in job.reads:
            from_y = ROW_PIXELS * read - 10
            bend_x = 54 - min(14 + 5 * abs(number - read), 60)
            shapes.append(
                f'<path d="M 54 {from_y} C {bend_x} {from_y} {bend_x} {y} 54 {y}" '
                'fill="none" stroke="#888"/>'
            )
        colour, suffix = ("#b35f00", ", then a sync") if job.is_synced else ("#2166ac", "")
        shapes.append(
            f'<circle cx="64" cy="{y}" r="10" fill="{colour}"/><text x="64" y="{y + 4}" '
            f'text-anchor="middle" fill="white" font-size="11">{number}</text>'
            f'<text x="82" y="{y + 4}">{escape(job.label)}{suffix}</text>'
        )
    more = f"<p>And {total_jobs - len(jobs)} more jobs.</p>" if total_jobs > len(jobs) else ""
    return (
        f'<div style="overflow-x: auto"><svg width="900" height="{ROW_PIXELS * len(jobs) + 4}" '
        'font-size="13" fill="currentColor" role="img" aria-label="Jobs, with an arc from each to '
        f'those that read it">{"".join(shapes)}</svg></div>{more}'
    )
