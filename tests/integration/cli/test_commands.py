import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.io

import cumulon as cm
from cumulon.runtime.backends.dask import local_cluster
from tests.support import preloaded
from tests.support.helpers import ROOT, assert_pinned_keys, relative_error
from tests.support.marks import slow

RSVD, RSVD_PAPER = ROOT / "examples" / "rsvd.py", ROOT / "examples" / "rsvd_paper.py"
PAPER = ("--machine", "c1.medium", "--market", "ec2-2014")
QUICK = (*PAPER, "--max-transient", 2, "--simulations", 200)


def rsvd_in_numpy(A):
    G = cm.random.normal(size=(64, len(A)), seed=0).compute()
    return G @ np.linalg.matrix_power(A @ A.T, 5) @ A


WITH_A_SMALL_SEARCH = """
import functools, cumulon
from cumulon.cli.main import main

small = {"machine": "c7g.16xlarge", "max_transient": 2, "simulations": 200}
cumulon.optimize = functools.partial(cumulon.optimize, **small)
main()
"""


@pytest.mark.parametrize(
    "entry", [("-c", WITH_A_SMALL_SEARCH), slow(("-m", "cumulon"))], ids=["small", "whole"]
)
@pytest.mark.broad
def test_the_demo_is_quiet_on_standard_error_and_leaves_only_its_folder(entry, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    python = preloaded.python() if "-c" in entry else [sys.executable]
    command = [*python, "-P", *entry, "demo", "--out", "shown"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("us-east-1", "no on-demand worker", "through 1 hit", "agrees with NumPy"):
        assert text in done.stdout
    written = {path.name for path in tmp_path.rglob("*")} - {"random.py", "shown"}
    assert written == {"plan.json", "report.html", "heatmap.png", "grid.csv", "run.html"}


def test_a_real_matrix_through_a_hit_agrees_with_numpy(cli, shared):
    path = shared / "matrices" / "bcsstk13.mtx"
    flags = ("--primary", 1, "--transient", 2, "--tile", 250, "--hit-at", 0.6)
    # Otherwise a quick primary node may already hold all that is needed.
    flags += ("--storage-primaries",)
    done = cli("run", RSVD, "--set", f"path={path}", *flags, "--out", "out", "--json")
    stats = json.loads(done.out)
    assert (done.status, done.err, stats["jobs"], stats["hits"]) == (0, "", 11, 1)
    assert stats["tiles_lost"] >= stats["tiles_recomputed"] > 0
    expected = rsvd_in_numpy(scipy.io.mmread(path).toarray())
    assert relative_error(np.load(stats["outputs"]["Y"]), expected) < 1e-10


@pytest.mark.parametrize("size", [(2, "--simulations", 200), slow((8,))])
def test_a_real_history_gives_a_recommendation(size, cli, shared):
    history = shared / "prices" / "c1.medium_us-east-1b_2016.json"
    flags = (
        "--machine",
        "c1.medium",
        "--market",
        history,
        "--primary",
        3,
        "--max-transient",
        *size,
    )
    answer = json.loads(cli("plan", RSVD_PAPER, *flags, "--json").out)
    advice = answer["recommendation"]
    assert advice["transient"] > 0
    assert advice["bid"] >= 0.0189
    assert advice["saving"] == pytest.approx(
        1 - advice["expected_cost"] / answer["baseline"]["cost"]
    )


@pytest.mark.usefixtures("blank_charts")
def test_run_follows_a_saved_plans_syncs(cli, tmp_path):
    A = np.random.default_rng(0).normal(size=(600, 550))
    np.save("A.npy", A)
    program = (RSVD, "--set", "path=A.npy")
    assert cli("plan", *program, *QUICK, "--primary", 1, "--tile", 200, "--out", "plan").status == 0
    saved = tmp_path / "plan" / "plan.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"syncs": [2, 9]}))
    done = cli("run", *program, "--plan", saved, "--transient", 2, "--out", "out", "--json")
    assert json.loads(done.out)["syncs"] == [2, 9]
    assert_pinned_keys("run", json.loads(done.out))
    assert relative_error(np.load("out/Y.npy"), rsvd_in_numpy(A)) < 1e-12

    refused = cli("run", *program, "--set", "power=4", "--plan", saved)
    assert refused.status == 2
    assert "made for another program" in refused.err


def test_run_can_plan_first(cli):
    np.save("A.npy", np.eye(40))
    done = cli("run", RSVD, "--set", "path=A.npy", *QUICK)
    for text in ("Baseline", "through 0 hits", "Y (64 x 40, float64)", "--out DIR"):
        assert text in done.out


def test_an_integer_overflow_fails_the_run_on_the_users_line(cli):
    np.save("A.npy", np.full((5, 5), 10**6))
    done = cli("run", RSVD, "--set", "path=A.npy")
    assert done.status
    assert "rsvd.py:9: a sum or a matrix product does not fit int64" in done.err


def test_explain_shows_jobs_splits_and_read_factors(cli):
    flags = ("--machine", "c1.medium", "--primary", 3, "--transient", 20)
    facts = json.loads(cli("explain", RSVD_PAPER, *flags, "--json").out)
    assert facts["flops"] == 11 * 2 * 2048 * 102_400**2
    job = facts["jobs"][1]
    assert job["read_factors"] == {"T1": job["split"]["columns"], "A": job["split"]["rows"]}
    text = cli("explain", RSVD_PAPER).out
    for part in ("11 jobs", "T2 = T1 @ A.T", "Read factors", "reordered"):
        assert part in text


def test_the_keys_of_explain_and_plan_are_the_pinned_ones(cli):
    np.savetxt("links.txt", [[0, 1], [1, 2], [2, 0]], "%d")
    looped = cli("explain", ROOT / "examples" / "pagerank.py", "--set", "path=links.txt", "--json")
    assert_pinned_keys("explain", json.loads(looped.out))
    assert_pinned_keys(
        "plan", json.loads(cli("plan", RSVD_PAPER, *QUICK, "--primary", 3, "--json").out)
    )


@pytest.mark.parametrize(
    ("arguments", "package", "extra"),
    [
        (("explain", RSVD, "--set", "path=s3://bucket/A.npy"), "s3fs", "aws"),
        (("run", RSVD, "--set", "path=A.npy", "--out", "s3://bucket/out"), "s3fs", "aws"),
        (("cloud", "list"), "boto3", "aws"),
        (("queue", "serve"), "fastapi", "server"),
        (("queue", "user", "someone", "--database", "postgresql://"), "psycopg", "server"),
    ],
)
def test_a_feature_whose_extra_is_missing_names_it(arguments, package, extra, cli, monkeypatch):
    np.save("A.npy", np.eye(3))
    monkeypatch.setitem(sys.modules, package, None)
    done = cli(*arguments)
    assert done.status == 2
    assert done.err.endswith(f"this needs {package}: pip install 'cumulon[{extra}]'\n")


def test_set_follows_annotations_and_prints_stay_out_of_the_json(cli, tmp_path):
    (tmp_path / "neighbour.py").write_text("import cumulon as cm")
    (tmp_path / "p.py").write_text(
        "from neighbour import cm\n"
        "def program(n, name: str = '', flip=True, scale: float | None = None):\n"
        "    print(repr((n, name, flip, scale)))\n"
        "    return cm.Program(Y=cm.ones(n))\n"
    )
    settings = ("n=3", "name=007", "flip=false", "scale=1e3")
    done = cli("explain", "p.py", "--json", *(f"--set={setting}" for setting in settings))
    assert done.err == "(3, '007', False, 1000.0)\n"
    assert json.loads(done.out)["jobs"][0]["shape"] == [1, 3]


FILES = {
    "short.mtx": "%%MatrixMarket matrix coordinate real general\n3 3 4\n1 1 1\n2 2 2\n",
    "text.npy": "1,2,3",
    "cut.json": '{"SpotPriceHistory": [{"Time',
    "plain.json.gz": "{}",
    "other.json": "{}",
    "syntax.py": "def program(:\n",
    "binary.py": "\0\1\2",
    "nothing.py": "x = 1\n",
    "raises.py": "def program():\n    return 1 / 0\n",
    "wrong.py": "import cumulon as cm\nprogram = cm.ones(3)\n",
    "shapes.py": "import cumulon as cm\n\ncm.ones((4, 1)) @ cm.ones((3, 2))",
    "needs.py": "def program(n): ...",
}
GOOD = (RSVD, "--set", "path=A.npy")
PLAN = ("plan", *GOOD, "--primary", 1, "--machine", "c1.medium", "--market")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("run", RSVD), "A.mtx does not exist"),
        (("run", RSVD, "--set", "path=short.mtx"), "short.mtx is damaged"),
        (("explain", RSVD, "--set", "path=text.npy"), "text.npy is damaged"),
        ((*PLAN, "gone.json"), "gone.json does not exist"),
        ((*PLAN, "cut.json"), "cut.json is not valid JSON"),
        ((*PLAN, "plain.json.gz"), "Not a gzipped file"),
        ((*PLAN, "other.json"), "no SpotPriceHistory"),
        ((*PLAN, "ec2"), "unknown market 'ec2'"),
        ((*PLAN, "ec2-2014", "--out", "A.npy"), "A.npy is not a folder"),
        (("run", *GOOD, "--plan", "gone.json"), "gone.json does not exist"),
        (("run", *GOOD, "--plan", "cut.json"), "cut.json is not valid JSON"),
        (("run", *GOOD, "--plan", "other.json"), "not a cumulon plan"),
        (("run", "gone.py"), "gone.py does not exist"),
        (("run", "."), "is a folder"),
        (("run", "syntax.py"), "syntax.py:1: not valid Python"),
        (("run", "binary.py"), "binary.py"),
        (("run", "nothing.py"), "does not define `program`"),
        (("run", "raises.py"), "raises.py:2: ZeroDivisionError"),
        (("run", "wrong.py"), "must be or return a cm.Program"),
        (("run", "shapes.py"), "shapes.py:3: cannot multiply (4, 1) by (3, 2)"),
        (("run", "needs.py"), "needs --set n="),
        (("run", RSVD_PAPER), "A is a placeholder"),
        (("run", *GOOD, "--set", "rnak=3"), "no argument 'rnak'"),
        (("run", *GOOD, "--set", "rank=many"), "'many' is not a valid int"),
        (("run", *GOOD, "--hit-at", 60, "--transient", 1), "from 0 to 1"),
        (("run", *GOOD, "--hit-at", 0.5), "transient node"),
        (("run", *GOOD, "--out", "o", "--format", "xlsx"), "unknown output format 'xlsx'"),
        (("run", *GOOD, "--tile", 0), "tile must be at least 1"),
        (("run", *GOOD, "--memory-limit", "1kB"), "more memory"),
    ],
)
def test_bad_input_ends_before_any_work_with_status_2_and_one_message(
    arguments, cause, cli, tmp_path, monkeypatch
):
    np.save("A.npy", np.eye(3))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(local_cluster, "ForkedProcess", lambda _: pytest.fail("a process started"))
    done = cli(*arguments)
    assert (done.status, done.out) == (2, "")
    (message,) = done.err.splitlines()
    assert cause in message


def test_help_ends_lines_only_between_words(cli, monkeypatch):
    for columns in (60, 80, 100):
        monkeypatch.setenv("COLUMNS", str(columns))
        shown = "".join(cli(*name.split(), "--help").out for name in ("run", "market fetch"))
        assert "--hit-at 0.6" in " ".join(shown.split()) and "-\n" not in shown and shown.isascii()


def test_explain_names_what_was_made_from_a_file(tmp_path):
    (tmp_path / "links.txt").write_text("5 7\n7 9\n9 5\n")
    np.save(tmp_path / "X.npy", np.eye(3))
    ids = cm.algorithms.pagerank(cm.load(tmp_path / "links.txt", "edges", relabel=True)).ids
    total = cm.load(tmp_path / "X.npy").sum()
    assert total  # This computes it, and keeps the value.
    text = cm.explain(cm.Program(Y=ids * total))
    assert "ids(links.txt)" in text and "from(X.npy)" in text and "input" not in text
