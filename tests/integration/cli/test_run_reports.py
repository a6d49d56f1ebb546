"""`cumulon run`: its report, its progress, and what it says after Ctrl-C."""

import json
import os
import shlex
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from cumulon.api.report_file import ReportFile
from cumulon.cli import venues
from cumulon.reports.text.progress import progress_to
from cumulon.tiles.errors import FileError, RunError
from tests.support import preloaded
from tests.support.helpers import WAIT_HERE, text_of
from tests.support.settings import job_by_job
from tests.support.simulated import SimulatedCluster

pytestmark = pytest.mark.usefixtures("no_chart_library")

X = np.linspace(0, 1, 81).reshape(9, 9)
PROGRAM = """
import cumulon as cm

def program(steps: int = 3):
    cm.ones(2).compute()
    return cm.Program(Y=cm.iterate(cm.sin, cm.load("data"), steps).state)
"""
DRIVER = f"""{WAIT_HERE}
import pathlib
from cumulon.cli.main import main
from cumulon.reports.text import progress
from cumulon.runtime.monitor import Monitor

def observe_until_saved(monitor, coordinator, now, observe=Monitor.observe):
    observe(monitor, coordinator, now)
    if any(pathlib.Path().glob("**/[!.]*.arrow")):
        wait_here()

progress.QUIET_SECONDS, Monitor.observe = 0, observe_until_saved
main()
"""


@pytest.fixture
def run(cli):
    Path("data").mkdir()
    np.save("data/X.npy", X)
    Path("p.py").write_text(PROGRAM)
    return lambda *flags: cli("run", "p.py", *flags)


@pytest.fixture
def simulated(monkeypatch):
    """No process is started. Returns the requests that got as far as a cluster."""
    requests = []

    def run_here(request, *_):
        requests.append(request)
        return venues.run.run(request.program, SimulatedCluster(1, 1), **request.options)

    monkeypatch.setattr(venues, "run_here", run_here)
    return requests


def test_a_bad_report_file_is_refused_before_anything_starts(run, simulated):
    Path("folder.html").mkdir()
    Path("locked.html").touch(0o444)
    Path("link.html").symlink_to("p.py")
    for report, cause in {
        "folder.html": "it is a folder",
        "locked.html": "read-only",
        "p.py/run.html": "is not a folder",
        "p.py": "must end in .html",
        "link.html": "must end in .html",
        "": "it is a folder",
        "x" * 300 + ".html": "too long",
        "data/run.html": "the program's input",
        "out.html": "needs a folder there",
        "memory://run.html": "names no file",
        "unknown://bucket/run.html": "unknown",
    }.items():
        refused = run("--out", "out.html/results", "--report", report)
        assert refused.status == 2 and cause in refused.err, refused.err
    refused = run("--cloud", "ec2.toml", "--detach", "--out", "memory://b/o", "--report", "r.html")
    assert refused.status == 2 and "--report must be a URL" in refused.err
    assert not simulated and Path("p.py").read_text() == PROGRAM


@pytest.mark.usefixtures("simulated")
def test_a_report_that_cannot_be_written_at_the_end_loses_nothing(run, monkeypatch, tmp_path):
    write = ReportFile.write

    def fill_the_disk(file, page):
        if file.shown == "run.html":
            raise FileError("cannot write run.html: No space left on device")
        write(file, page)

    monkeypatch.setattr(ReportFile, "write", fill_the_disk)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    done = run("--out", "out", "--report", "run.html", "--json")
    assert done.status == 0 and "report was not saved: cannot write run.html: No space" in done.err
    np.testing.assert_allclose(
        np.load(json.loads(done.out)["outputs"]["Y"]), np.sin(np.sin(np.sin(X)))
    )
    assert "Run of p.py" in Path(done.err.split()[-2]).read_text()


def interrupt_at(share, error=KeyboardInterrupt):
    def interrupt(done):
        # The program's file computes something too.
        if done >= share and calls.count(1.0):
            raise error
        calls.append(done)

    calls = []
    return progress_to(interrupt)


@pytest.mark.usefixtures("simulated")
def test_an_interrupt_says_when_nothing_was_kept_and_what_to_type(run):
    with interrupt_at(0):
        told = run("--set", "steps=4").err.splitlines()
    assert "Nothing was kept, because it had no work directory" in told[-2]
    assert told[-1] == "  cumulon run p.py --set steps=4 --workdir cumulon-work"
    with interrupt_at(0):
        told = run("--workdir", "my work").err.splitlines()
    assert "No finished work had been saved yet" in told[-2]
    assert told[-1] == "  cumulon run p.py --workdir 'my work' --resume"
    with interrupt_at(0):
        assert "had not yet saved any finished work" in run("--store", "bucket", "--out", "o").err


def test_an_interrupt_before_or_after_the_run_says_so(run, simulated, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run_here = venues.run_here
    monkeypatch.setattr(venues, "run_here", lambda *given: interrupt(run_here(*given)))
    assert "its outputs are saved:\n  Y: " in run("--out", "out", "--report", "run.html").err
    assert "The run computed Y in" in text_of(Path("run.html").read_text())
    monkeypatch.setattr(venues, "run_here", interrupt)
    assert "The run had not begun. Nothing was kept." in run("--out", "out").err


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (KeyboardInterrupt(), 130, "Somebody pressed Ctrl-C"),
        (RunError("s3://me:secret@b/x is gone"), 1, "Error: s3://b/x is gone"),
        (MemoryError("9 GiB"), 1, "Error: MemoryError("),
    ],
)
def test_a_stopped_run_has_a_report_whose_command_goes_on(
    run, cli, monkeypatch, error, status, cause
):
    job_by_job(monkeypatch)
    flags = "--set", "steps=6", "--store", "bucket", "--out", "out", "--report", "run.html"
    with interrupt_at(0.7, error):
        stopped = run(*flags)
    assert stopped.status == status and "The report is in run.html." in stopped.err
    page = text_of(Path("run.html").read_text())
    assert "Unfinished run of p.py The run did not finish." in page and cause in page
    assert f"is kept in {Path('out.cumulon-work').resolve()}" in page and "secret" not in page
    assert "Where the time went" in page and "results are saved" not in page

    command = page.partition("Go on with: cumulon")[2].partition("Type it")[0]
    assert cli(*shlex.split(command)).status == 0
    assert "went on from saved work" in text_of(Path("run.html").read_text())


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("trouble", [KeyboardInterrupt, FileError("the disk is full"), TypeError])
def test_trouble_with_the_report_does_not_hide_the_runs_error(run, monkeypatch, trouble):
    def write(*_):
        raise trouble

    monkeypatch.setattr(ReportFile, "write", write)
    with interrupt_at(0, RunError("a node broke")):
        failed = run("--report", "run.html")
    assert failed.status == 1 and failed.err.endswith("Error: a node broke\n")


def test_a_refused_run_leaves_the_earlier_report(run):
    Path("run.html").write_text("earlier")
    assert run("--report", "run.html", "--transient", 0, "--hit-at", 0.5).status == 2
    assert Path("run.html").read_text() == "earlier"


@pytest.mark.slow
def test_a_stopped_replay_has_a_report(run):
    Path("prices.csv").write_text(
        "time,price\n2024-01-01T00:00:00Z,0.02\n2024-01-05T00:00:00Z,0.02\n"
    )
    flags = "--transient", 1, "--replay", "prices.csv", "--bid", 0.1, "--report", "run.html"
    with interrupt_at(0.5):
        assert run(*flags).status == 130
    page = text_of(Path("run.html").read_text())
    assert "It was interrupted" in page and "in a replay of a market's history" in page


@pytest.mark.broad
def test_a_terminal_shows_progress_and_after_ctrl_c_the_command_that_resumes(run, cli):
    pty = pytest.importorskip("pty")
    (screen, terminal), shown = pty.openpty(), bytearray()

    def read_screen():
        with suppress(OSError):
            while text := os.read(screen, 4096):
                shown.extend(text)

    flags = "--set", "steps=300", "--primary", "0", "--out", "my out", "--report", "run.html"
    with subprocess.Popen(
        [*preloaded.python(), "-c", DRIVER, "run", "p.py", *flags, "--json"],
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
    ) as driver:
        os.close(terminal)
        (reader := threading.Thread(target=read_screen)).start()
        assert driver.stdout.readline() == "here\n"
        driver.send_signal(signal.SIGINT)
        assert (driver.wait(), driver.stdout.read()) == (130, "")
    reader.join()
    os.close(screen)
    *_, kept, command = (told := shown.decode()).splitlines()
    assert "Running" in told and " transient) | no bill | " in told
    assert f"is kept in {Path('my out.cumulon-work').resolve()}. Go on with:" in kept

    assert command.strip() in text_of(Path("run.html").read_text())

    name, *arguments = shlex.split(command)
    assert name == "cumulon" and json.loads(cli(*arguments).out)["resumed"]
    expected = X
    for _ in range(300):
        expected = np.sin(expected)
    np.testing.assert_allclose(np.load("my out/Y.npy"), expected)
    assert "went on from saved work" in text_of(Path("run.html").read_text())
