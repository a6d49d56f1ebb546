"""`cumulon demo`"""

from pathlib import Path

import click
import numpy as np

import cumulon
from cumulon.cli.commands.plan import report_saved_files
from cumulon.cli.options import ANY_PATH
from cumulon.language import linalg, random
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.program import Program
from cumulon.language.sources import placeholder
from cumulon.tiles.errors import RunError
from cumulon.tiles.io.files import check_folder

POWER = 5
TOLERANCE = 1e-10


def rsvd_1(G: Matrix, A: Matrix) -> Program:
    return Program(Y=G @ linalg.matrix_power(A @ A.T, POWER) @ A)


def paper_rsvd_1() -> Program:
    G = random.normal(size=(2048, 102_400), seed=0)
    return rsvd_1(G, placeholder((102_400, 102_400), name="A"))


@click.command()
@click.option("--out", type=ANY_PATH, default="cumulon-demo", show_default=True, help="Folder.")
def demo(out: Path) -> None:
    """Plan a large program on AWS, then run a small one through a real loss.

    Example: cumulon demo --out cumulon-demo
    """
    from cumulon.reports.text.plan_summaries import advice_summary
    from cumulon.reports.text.run_summaries import run_summary
    from cumulon.reports.text.terminal import show

    check_folder(out)
    click.echo("1. Planning Y = G (A A^T)^5 A on AWS, for an A of 78 GiB. Nothing is rented.\n")
    advice = cumulon.optimize(paper_rsvd_1())
    show(advice_summary(advice))
    advice.save(out)
    report_saved_files(out)

    click.echo(
        "\n2. Running it here for a 1,500 x 1,500 A, with no on-demand worker. Two processes stand"
        "\n   for spot machines. Both are killed at 60% of the tasks, and two new ones take over.\n"
    )
    rng = np.random.default_rng(0)
    G, A = rng.normal(size=(64, 1500)), rng.normal(size=(1500, 1500))
    with cumulon.LocalCluster(primary=0, transient=2) as cluster:
        result = cumulon.run(rsvd_1(asarray(G), asarray(A)), cluster, tile=250, hit_at=0.6)
    show(run_summary(result.stats))
    expected = G @ np.linalg.matrix_power(A @ A.T, POWER) @ A
    error = np.linalg.norm(result["Y"] - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE:
        raise RunError(f"the result differs from NumPy's by {error:.1e}")
    click.echo(f"The result agrees with NumPy: the relative error is {error:.1e}.")
    result.report(out / "run.html", name="the demo")
    click.echo(f"Wrote {out / 'run.html'}, with the timeline of this run.")
