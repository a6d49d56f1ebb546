"""The code in the README and the manual, page by page. `FILE` and `DIR` are taken literally.

test_slow_blocks.py finishes what installs, rents or calibrates.
"""

import gzip
import io
import json
import re
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import s3fs
import scipy.io
from scipy import sparse
from werkzeug.wrappers import Response

import cumulon as cm
from cumulon.api.kept_work import KeptWork
from cumulon.cli import interrupts, venues
from cumulon.cli.main import cumulon
from cumulon.cloud.aws.fleet import Fleet
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.optimizer import billing, markets
from cumulon.optimizer.catalog import presets
from cumulon.optimizer.search.replan import Choice
from cumulon.plans.operators.registry import OPERATORS
from cumulon.reports.text.run_status import status_line
from cumulon.runtime.autoscale.replanner import Replanner
from cumulon.runtime.monitor import Status
from cumulon.runtime.scheduler.timeline import NodeCount
from cumulon.service.scheduling.config import Config
from cumulon.tiles.errors import RunError
from tests.integration.docs.conftest import ALREADY_DONE, CLOUD_FILE, RECORDS
from tests.integration.docs.reader import PAGES
from tests.integration.docs.terminal import CommandFailed
from tests.support.helpers import (
    assert_close,
    hand_plan,
    price_page,
)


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
def test_readme(reader, aws, launches):
    aws.client("s3").create_bucket(Bucket="bucket")
    Path("cloud.toml").write_text(CLOUD_FILE)
    reader.run("# job.py")
    with pytest.raises(CommandFailed, match="as far as the test goes"):
        reader.run("cumulon plan")
    reader.leave("make demo")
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
def launches(aws, monkeypatch):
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
def test_tutorial(reader, aws, launches, monkeypatch, capsys):
    reader.save("max_cost", "cloud.toml")
    reader.leave("pip install")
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


def test_files(reader, aws, monkeypatch):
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
def test_markets(reader, aws):
    Path("history.json").unlink()
    aws.fault = lambda *_: Response(price_page(RECORDS, "")[1])
    reader.run_all()
    assert json.loads(Path("model.json").read_text())["history"]["records"] == len(RECORDS)


def test_machines(reader, monkeypatch):
    def made_up_profile(name, on_demand_price, **_):
        return replace(presets.C1_MEDIUM, name=name, on_demand_price=on_demand_price)

    monkeypatch.setattr(cm, "calibrate", made_up_profile)
    reader.rehearse("cumulon calibrate")
    assert "c7i.large" in reader.done[-1].out


@pytest.mark.broad
def test_running(reader):
    hand_plan(reader.page.program, 8, lambda _: (1, 1, 1)).save("plan.json")
    found = SimpleNamespace(choice=Choice(20, 66, (1,)), stopped_share=0)
    before = SimpleNamespace(choice=Choice(5, 11, ()), _deadline_hours=None)
    news = Replanner._news(before, found, {"expected_cost": 50.98, "expected_hours": 2.1})
    assert " ".join(reader.take("planned again")[1].split()).endswith(f", so {news}")
    reader.run_all()
    assert_close(np.load("results/Y.npy"), cm.run(reader.page.program)["Y"])


@pytest.mark.broad
def test_clusters(reader):
    for marker in ("openssl", "dask scheduler", "cumulon run", "cm.connect"):
        reader.run(marker)
    assert_close(np.load("DIR/Y.npy"), reader.page.result["Y"])


@pytest.mark.broad
def test_ec2(reader, aws, launches):
    aws.client("s3").create_bucket(Bucket="bucket")
    reader.save("max_cost = 20", "ec2.toml")
    for marker in ("cumulon plan", "--detach"):
        with pytest.raises(CommandFailed, match="as far as the test goes"):
            reader.rehearse(marker, without="pip install")
    with pytest.raises(RunError, match="as far as the test goes"):
        reader.run("EC2Cluster")
    assert [order.settings.max_cost for order in launches] == [20] * 3


@pytest.mark.broad
def test_queue(reader):
    Path("matrices").mkdir()
    np.save("matrices/A.npy", np.eye(3))
    reader.save("max_nodes", "settings.toml")
    assert Config.usual(5, 1, 1).overridden_by("settings.toml").low.timeout_seconds == 3600
    reader.rehearse("queue serve", without="pip install")
    reader.run(last_may_say=ALREADY_DONE)
    assert reader.done[-1].status or "cancelled" in reader.done[-1].out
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
