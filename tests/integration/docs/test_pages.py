"""Every block of code in the README and the manual. `FILE` and `DIR` are taken literally."""

import gzip
import io
import json
import re
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import s3fs
import scipy.io
import yaml
from scipy import sparse
from werkzeug.wrappers import Response

import cumulon as cm
from cumulon.api.kept_work import KeptWork
from cumulon.cli import interrupts, venues
from cumulon.cli.main import cumulon
from cumulon.cli.program_file import load_program
from cumulon.cloud.aws.fleet import Fleet
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.optimizer import billing, markets
from cumulon.optimizer.catalog import presets
from cumulon.plans.operators.registry import OPERATORS
from cumulon.reports.text.run_status import status_line
from cumulon.runtime.monitor import Status
from cumulon.runtime.scheduler.timeline import NodeCount
from cumulon.service.scheduling.config import Config
from cumulon.tiles.errors import RunError
from tests.integration.cloud.conftest import aws  # noqa: F401
from tests.integration.docs.mock_operator import operator_for
from tests.integration.docs.reader import LOOPBACK, PAGES, CommandFailed, Reader, blocks_of
from tests.support.helpers import (
    ROOT,
    assert_close,
    hand_plan,
    price_page,
    price_records,
    until,
    write_history,
)

PROGRAM = """
import cumulon as cm

X = cm.random.normal(size=(40, 8), seed=0)
program = cm.Program(Y=X.T @ cm.tanh(X))
"""
RECORDS = price_records([0, 100, 101, 400], [0.02, 0.9, 0.03, 0.02], "us-east-1b")
SMALL_SEARCH = {"simulations": 100, "max_transient": 2}


@pytest.fixture
def reader(request, cli, monkeypatch, blank_charts):
    """Of the page that the test is named after."""
    Path("FILE").write_text(PROGRAM)
    write_history(Path("history.json"), RECORDS)
    shutil.copytree(ROOT / "examples", "examples")
    name = getattr(request, "param", request.node.name.removeprefix("test_")).replace("_", "-")
    # The page on planning searches the whole catalogue, so these need not.
    few_types = {"machine": "c7g.8xlarge"} if name in ("readme", "tutorial") else {}
    defaults = {
        "plan": SMALL_SEARCH | few_types,
        "backtest": SMALL_SEARCH | {"folds": 1, "runs": 10},
    }
    monkeypatch.setitem(cumulon.context_settings, "default_map", defaults)

    def made_up_profile(name, on_demand_price, **_):
        return replace(presets.C1_MEDIUM, name=name, on_demand_price=on_demand_price)

    monkeypatch.setattr(cm, "calibrate", made_up_profile)
    reader = Reader(name if name in PAGES else name.upper(), cli, monkeypatch)
    vars(reader.page).update(cm=cm, program=load_program(Path("FILE"), []))
    yield reader
    reader.end_servers()
    assert not reader.unread
    for done in reader.done:
        assert "Traceback" not in done.err and "distributed" not in done.err


def test_every_page_with_code_has_a_test():
    with_code = {name.lower().replace("-", "_") for name in PAGES if blocks_of(name)}
    assert {f"test_{name}" for name in with_code} <= globals().keys()


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_commands_in_sentences_exist_with_their_flags(page):
    for line in re.findall(r"`cumulon ([^`]+)`", page.read_text("utf-8")):
        command, words = cumulon, line.split()
        while words and hasattr(command, "commands") and words[0][0] != "-":
            command = command.commands[words.pop(0)]
        flags = {flag for each in command.params for flag in each.opts + each.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= flags | {"--help"}, line


@pytest.mark.broad
def test_readme(reader, aws, launches):  # noqa: F811
    aws.client("s3").create_bucket(Bucket="bucket")
    Path("cloud.toml").write_text('region = "us-east-1"\ninstance_profile = "cumulon-nodes"')
    reader.run("# job.py")
    with pytest.raises(CommandFailed, match="as far as the test goes"):
        reader.run("cumulon plan")
    reader.run_all()
    job = runpy.run_path("job.py")
    A, G = cm.compute(job["A"], job["G"])
    assert_close(np.load("results/Y.npy"), G @ np.linalg.matrix_power(A @ A.T, 5) @ A)
    assert "through 1 hit" in reader.done[-1].out


@pytest.mark.broad
def test_paper(reader):
    reader.run_all()
    assert "$5.09" in reader.done[0].out


@pytest.fixture
def launches(aws, monkeypatch):  # noqa: F811
    """The launches on EC2 that were ordered. None gets further than that."""

    def stop(fleet):
        orders.append(fleet.spec)
        raise RunError("this is as far as the test goes")

    orders = []
    aws.add_instance_profile("cumulon-nodes")
    monkeypatch.setattr(Fleet, "launch_primaries", stop)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\ny\n"))
    return orders


@pytest.mark.broad
def test_tutorial(reader, aws, launches, monkeypatch, capsys):  # noqa: F811
    Path("cloud.toml").write_text(reader.take("max_cost")[1])
    while len(reader.unread) > 1:
        reader.run()
    assert "item-7" in capsys.readouterr().out.splitlines()[0]
    *_, large_plan, run = reader.done
    assert int(re.search(r"(\d+)%", large_plan.out)[1]) > 50
    assert "through 1 hit" in run.out and "s3://tutorial/results" in Path("run.html").read_text()

    monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
    s3fs.S3FileSystem.clear_instance_cache()
    (s3 := aws.client("s3")).create_bucket(Bucket="your-bucket")
    s3.upload_file("table.parquet", "your-bucket", "table.parquet")
    with pytest.raises(CommandFailed, match="as far as the test goes"):
        reader.run()
    assert launches[0].settings.max_cost == 1


def test_coming_from(reader):
    X, y = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30.0)
    np.save("X.npy", X)
    np.save("y.npy", y)
    reader.run()
    assert_close(reader.page.weights.compute(), reader.page.ridge(X, y, 0.1))
    reader.run_all()
    assert_close(reader.page.covariance, np.cov(X.T))


def test_language(reader):
    reader.run_all()
    A, x = cm.compute(reader.page.A, reader.page.x)
    assert_close(A @ x, (x @ A @ x) * x)
    assert_close(reader.page.w.compute(), np.ones(20))


def test_numpy(reader):
    reader.run_all()
    assert_close(reader.page.neighbours, reader.page.nearest(reader.page.X.compute(), 3))


def test_files(reader, aws, monkeypatch):  # noqa: F811
    np.save("A.npy", np.eye(2))
    Path("sales.csv").write_text("shop,price,units\nnorth,2.5,4\n")
    Path("votes.txt.gz").write_bytes(gzip.compress(b"3 7\n7 9\n"))
    Path("keys").write_text("[research]\naws_access_key_id=dummy\naws_secret_access_key=dummy")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    pd.DataFrame({"a": [1.0], "b": [2.0]}).to_parquet(table := io.BytesIO())
    (s3 := aws.client("s3")).create_bucket(Bucket="bucket")
    s3.put_object(Bucket="bucket", Key="embeddings/0.parquet", Body=table.getvalue())
    angles = np.arange(12) ** 1.1 / 10
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]).tolist()
    pd.DataFrame({"id": list("abcdefghijkl"), "vector": vectors}).to_parquet("items.parquet")
    reader.run_all()
    assert "".join(pd.read_parquet("results/nearest.parquet").loc["l"]) == "kjihgfedcb"
    assert reader.page.R.compute().tolist() == [[1, 2]]
    assert reader.page.W.row_labels.tolist() == [3, 7, 9]


def test_algorithms(reader):
    scipy.io.mmwrite("counts.mtx", sparse.random_array((40, 20), density=0.3, rng=0))
    Path("votes.txt").write_text("3 7\n7 3\n")
    reader.run_all()
    assert reader.page.projected.shape == (40, 16)
    assert reader.page.fit.coef.shape == (3, 5)
    assert reader.page.best.ids[:2, 0].compute().tolist() == ["punk", "soul"]
    assert reader.page.by_id == pytest.approx({3: 0.5, 7: 0.5})


@pytest.mark.broad
def test_graphs(reader):
    reader.run_all()
    assert reader.page.from_oak == {"oak": 0, "elm": 4, "ash": 4, "fir": np.inf, "yew": np.inf}
    assert reader.page.islands == 2
    assert sorted(reader.page.one_edge)[:3] == [4, 9, np.inf]


@pytest.mark.broad
def test_planning(reader):
    Path("prices.csv").write_text("type,price\nc1.medium,0.145\n")
    reader.run_all()
    assert cm.Plan.load("DIR/plan.json").primary == 3


@pytest.mark.broad
def test_reports(reader):
    line = status_line(Status(NodeCount(0, 1, 8, 0), hits=1, cost=1.42, seconds_left=720))
    assert reader.take(" spent ")[1].partition("until")[0] == line.partition("until")[0]
    *_, told, command = reader.take("Interrupted.")[1].splitlines()
    kept = KeptWork(0.62, None, "s3://bucket/results.cumulon-work", int(1.2 * 2**30))
    typed = SimpleNamespace(obj=command.split()[1:-1], params={"out": None})
    assert interrupts._advice(kept, typed) == f"{told}\n{command}"
    reader.run_all()
    assert "Plan for FILE" in Path("plan/report.html").read_text("utf-8")
    picked = cm.Plan.load("picked/plan.json")
    assert (picked.primary, picked.transient) == (1, 2)
    assert "It lost nodes once" in Path("run.html").read_text("utf-8")
    assert "Run of my program" in Path("python-run.html").read_text("utf-8")


@pytest.mark.broad
def test_markets(reader, aws):  # noqa: F811
    Path("history.json").unlink()
    aws.fault = lambda *_: Response(price_page(RECORDS, "")[1])
    reader.run_all()
    assert json.loads(Path("model.json").read_text())["history"]["records"] == len(RECORDS)


def test_machines(reader):
    reader.run_all()
    assert "c7i.large" in reader.done[-1].out


@pytest.mark.broad
def test_running(reader):
    hand_plan(reader.page.program, 8, lambda _: (1, 1, 1)).save("plan.json")
    assert reader.take("planned again")[0] == "text"
    reader.run_all()
    assert_close(np.load("results/Y.npy"), cm.run(reader.page.program)["Y"])


@pytest.mark.broad
def test_clusters(reader, monkeypatch):
    for recipe in ("KubeCluster", "NetworkPolicy", "primary.yaml", "transient.yaml"):
        language, text = reader.take(recipe)
        assert language == "yaml" or compile(text, recipe, "exec")
    reader.run("openssl")
    reader.run("dask scheduler")
    reader.run_all()
    assert_close(np.load("DIR/Y.npy"), reader.page.result["Y"])


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["clusters"], indirect=True)
def test_the_kubernetes_recipe_on_a_mock_operator(reader, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_kubernetes.operator", operator_for(reader))
    reader.page.IMAGE = "image"
    reader.run("KubeCluster")
    assert_close(reader.page.result["Y"], cm.run(reader.page.program)["Y"])
    policy = yaml.safe_load(reader.take("NetworkPolicy")[1])["spec"]
    assert [*policy["podSelector"]["matchLabels"].values()] == ["matrices"]
    reader.unread.clear()


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["clusters"], indirect=True)
def test_the_commands_of_the_skypilot_recipe(reader, monkeypatch):
    reader.run("openssl")
    monkeypatch.setenv("HEAD", LOOPBACK)
    settings = [line for line in reader.take("FLAGS=")[1].splitlines() if line[:4] != "dask"]
    tasks = (yaml.safe_load(reader.take(f"{role}.yaml")[1]) for role in ("primary", "transient"))
    for line in (*settings, *(line for task in tasks for line in task["run"].splitlines())):
        reader.run_line(line.replace("$(hostname -i)", LOOPBACK))
    reader.run('tls = {"')
    assert_close(reader.page.result["Y"], cm.run(reader.page.program)["Y"])
    reader.unread.clear()


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["ec2"], indirect=True)
def test_the_page_on_ec2_to_its_end(reader, aws, monkeypatch):  # noqa: F811
    aws.client("s3").create_bucket(Bucket="bucket")
    aws.add_instance_profile("cumulon-nodes")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\ny\n"))
    Path("ec2.toml").write_text(reader.take("max_cost = 20")[1])
    reader.run_all()
    assert "s3://bucket/results/Y.npy" in reader.done[-1].out
    assert_close(cm.load("s3://bucket/results/Y.npy").compute(), cm.run(reader.page.program)["Y"])
    assert reader.page.cluster.bill()["cost"] > 0
    until(lambda: not aws.living)


@pytest.mark.broad
def test_ec2(reader, aws, launches):  # noqa: F811
    aws.client("s3").create_bucket(Bucket="bucket")
    Path("ec2.toml").write_text(reader.take("max_cost = 20")[1])
    blocks = {"cumulon plan": CommandFailed, "EC2Cluster": RunError, "--detach": CommandFailed}
    for marker, error in blocks.items():
        with pytest.raises(error, match="as far as the test goes"):
            reader.run(marker)
    assert [order.settings.max_cost for order in launches] == [20] * 3


@pytest.mark.broad
def test_queue(reader):
    Path("matrices").mkdir()
    np.save("matrices/A.npy", np.eye(3))
    Path("settings.toml").write_text(reader.take("max_nodes")[1])
    assert Config.usual(5, 1, 1).overridden_by("settings.toml").low.timeout_seconds == 3600
    try:
        reader.run_all()
    except CommandFailed as error:
        # The second job may be over before it is cancelled.
        assert re.fullmatch(r"cumulon queue cancel .*its state is done.*", str(error), re.S)
    else:
        assert "cancelled" in reader.done[-1].out
    assert [done.status for done in reader.done[:-1]] == [0] * 3
    assert np.load("matrices/results/Y.npy").shape == (64, 3)


def test_architecture(reader, cli):
    reader.take("node agents")
    with (
        patch.dict(OPERATORS),
        patch.dict(markets.PRESETS),
        patch.dict(billing.RULES),
        patch.dict(venues.PROVIDERS),
    ):
        reader.run_all()
        X = np.arange(6).reshape(2, 3)
        program = cm.Program(Y=reader.page.softplus(cm.asarray(X)) @ X.T)
        assert "softplus(" in cm.explain(program)
        sent = from_graph(json.loads(json.dumps(to_graph(program))), None)
        assert_close(cm.run(sent)["Y"], np.log1p(np.exp(X)) @ X.T)

        Path("home.toml").write_text('provider = "home"')
        terms = "--machine", "c1.medium", "--market", "steady", "--billing", "ten-minutes-at-least"
        done = cli(
            "run", "FILE", *terms, "--max-transient", 1, "--cloud", "home.toml", "--out", "o"
        )
        assert (done.status, "$0.0242" in done.out, Path("o/Y.npy").exists()) == (0, True, True)
    assert "unknown provider 'home'" in cli("run", "FILE", "--cloud", "home.toml").err
