"""The manual's lines that install, rent or calibrate. `SLOW_BLOCKS` says which each test owes."""

import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import s3fs

import cumulon as cm
from tests.integration.docs import stand_ins
from tests.integration.docs.conftest import ALREADY_DONE, CLOUD_FILE
from tests.integration.docs.mock_operator import operator_for
from tests.integration.docs.reader import is_listening
from tests.integration.docs.terminal import Terminal, new_users_environment
from tests.support.checkout import commit_checkout
from tests.support.helpers import ROOT, assert_close, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
NEW_ENVIRONMENT = "python3 -m venv .venv && . .venv/bin/activate"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return commit_checkout(tmp_path_factory.mktemp("source"))


@pytest.fixture
def clone(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", source, folder], check=True)
    return folder


@pytest.fixture
def terminal(reader, tmp_path_factory):
    with closing(Terminal(tmp_path_factory.mktemp("logs"), new_users_environment())) as terminal:
        reader.terminal = terminal
        yield terminal


@pytest.fixture
def account(aws, monkeypatch):
    """A mock of AWS that has what the pages ask for, and a user who agrees to each launch."""
    aws.client("s3").create_bucket(Bucket="bucket")
    aws.add_instance_profile("cumulon-nodes")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\ny\n"))
    return aws


@pytest.fixture
def machines(terminal, tmp_path_factory):
    """The folder of the stand-ins. The terminal finds them, and then the tests' own packages."""
    stand_ins.install(folder := tmp_path_factory.mktemp("machines"))
    path = f"{folder}/bin:{Path(sys.executable).parent}:$PATH"
    terminal.type(f'export MACHINES="{folder}" PATH="{path}" PYTHONPATH="{ROOT}"')
    return folder


def test_the_readmes_make_targets(reader, terminal, clone):
    # CI runs `make test` whole. Here it only has to work in a new clone.
    terminal.type(f"cd {clone}; export PYTEST_ADDOPTS=tests/unit/tiles/test_formats_globs.py")
    reader.run("make demo")
    demo, tests = terminal.printed[-2:]
    assert "through 1 hit" in demo and re.search(r"\d+ passed", tests)
    terminal.type("make docs")
    for page in ("cumulon-demo/report.html", "cumulon-demo/run.html", "build/manual/index.html"):
        assert (clone / page).exists()


def test_the_readme_rents_machines(reader, account):
    Path("cloud.toml").write_text(CLOUD_FILE)
    reader.run("# job.py")
    reader.run("cumulon plan")
    expected = cm.run(runpy.run_path("job.py")["program"])["Y"]
    assert_close(cm.load("s3://bucket/results/Y.npy").compute(), expected)
    until(lambda: not account.living)


def test_the_tutorial_in_a_terminal(reader, terminal, clone, account):
    reader.save("max_cost", "cloud.toml")
    terminal.type(f"cd {clone}")
    reader.run("pip install")
    terminal.type("cd -")
    while len(reader.unread) > 1:
        reader.run()
    *_, run, shown, _ = terminal.printed
    assert "through 1 hit" in run and "item-7" in shown.splitlines()[0]
    assert "vegaEmbed" in Path("run.html").read_text("utf-8")
    until(lambda: not is_listening(reader.port))

    # The mock's instances have the tests' packages, so the driver needs those too.
    reader.terminal = None
    (s3 := account.client("s3")).create_bucket(Bucket="your-bucket")
    s3.upload_file("table.parquet", "your-bucket", "table.parquet")
    reader.run("BUCKET=")
    scores = pq.read_table("your-bucket/results/score.parquet", filesystem=s3fs.S3FileSystem())
    assert scores.sort_by("score")["id"][0].as_py() == "item-7"
    until(lambda: not account.living)


def test_the_queue_in_a_terminal(reader, terminal, clone):
    Path("matrices").mkdir()
    np.save("matrices/A.npy", np.eye(3))
    terminal.type(f"cd {clone} && {NEW_ENVIRONMENT}")
    reader.run("pip install")
    reader.run("queue submit", last_may_say=ALREADY_DONE)
    assert np.load("matrices/results/Y.npy").shape == (64, 3)


def test_the_page_on_ec2_to_its_end(account, reader, terminal, clone, monkeypatch):
    shutil.copy("FILE", clone)
    monkeypatch.chdir(clone)
    # The mock's instances have the tests' packages, so the driver needs those versions.
    wire = "dask", "distributed", "numpy", "scipy"
    Path("versions").write_text("\n".join(f"{name}=={metadata.version(name)}" for name in wire))
    terminal.type(f"cd {clone} && {NEW_ENVIRONMENT} && export PIP_CONSTRAINT=versions")
    reader.save("max_cost = 20", "ec2.toml")
    reader.run("pip install")
    expected = cm.run(reader.page.program)["Y"]
    assert_close(cm.load("s3://bucket/results/Y.npy").compute(), expected)

    reader.terminal = None
    reader.run_all()
    assert "s3://bucket/results/Y.npy" in reader.done[-1].out
    assert_close(cm.load("s3://bucket/results/Y.npy").compute(), expected)
    assert reader.page.cluster.bill()["cost"] > 0
    until(lambda: not account.living)


def test_a_real_calibration(reader):
    reader.run("cumulon calibrate")
    profile = json.loads(Path("c7i.json").read_text())
    assert (profile["name"], profile["on_demand_price"]) == ("c7i.large", 0.089)
    assert profile["flops_per_second"] > 0 and "c7i.large" in reader.done[-1].out


def test_the_kubernetes_recipe(reader, machines, monkeypatch):
    reader.save("NetworkPolicy", "policy.yaml")
    reader.run("kubectl")
    policy = json.loads((machines / "policy.json").read_text())["spec"]
    own_pods = {"matchLabels": {"dask.org/cluster-name": "matrices"}}
    assert policy["podSelector"] == policy["ingress"][0]["from"][0]["podSelector"] == own_pods

    reader.terminal, reader.page.IMAGE = None, "image"
    monkeypatch.setitem(sys.modules, "dask_kubernetes.operator", operator := operator_for(reader))
    reader.run("KubeCluster")
    assert_close(reader.page.result["Y"], cm.run(reader.page.program)["Y"])
    assert reader.page.spec["metadata"]["name"] == "matrices"
    pools = [pool for pod in operator.pods for pool in pod["nodeSelector"].values()]
    assert pools == ["on-demand", "on-demand", "spot"]


@pytest.mark.skipif(sys.platform != "linux", reason="each machine needs a loopback address")
def test_the_skypilot_recipe(reader, terminal, machines, clone):
    reader.places['"3.11"'] = '"{}.{}"'.format(*sys.version_info)
    terminal.type(f"CLONE={clone}")
    reader.save("# node.yaml", "node.yaml")
    reader.run("openssl")
    reader.run("pip wheel")
    for name in ("steady", "spot-1"):
        until(lambda name=name: "Registered to" in (machines / name / "run.log").read_text())
    reader.run("ssh -f")
    assert_close(np.load("DIR/Y.npy"), cm.run(reader.page.program)["Y"])

    facts = [
        json.loads((machines / name / "machine.json").read_text()) for name in ("steady", "spot-1")
    ]
    assert [each["is_spot"] for each in facts] == [False, True]
    workers = [psutil.Process(each["pid"]) for each in facts]
    reader.run("sky down")
    until(lambda: not any(map(_is_alive, workers)))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
