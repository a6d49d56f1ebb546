"""`map_blocks` on the queue: refused by default, and run on the nodes where code is allowed."""

import base64
import json
import os
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import rankdata

import cumulon as cm
from cumulon.service import client as client_module
from cumulon.service.client import Client
from cumulon.service.execution.providers import LocalProvider
from cumulon.service.server import serving
from tests.integration.service.conftest import X, make_files
from tests.support.helpers import assert_close

RANKS = """
import os
import numpy as np
import cumulon as cm
from row_ranks import ranked

X = cm.load("X.npy")
program = cm.Program(
    ranks=cm.map_blocks(ranked, X), pids=cm.map_blocks(lambda r: np.full(len(r), os.getpid()), X)
)
"""
NEIGHBOUR = "def ranked(rows):\n    return 1 + rows.argsort(axis=1).argsort(axis=1)\n"


@contextmanager
def served(folder, **options):
    provider = LocalProvider()
    config = replace(provider.config, max_nodes=1)
    config = replace(config, low=replace(config.low, timeout_seconds=10_000))
    with serving(folder / "data", [str(folder)], provider, config, **options) as server:
        yield server, Client(server.url, (folder / "data" / "token").read_text())
    assert server.engine.failure is None


def submit_waiting(client, folder, matrix):
    return client.submit(cm.Program(Y=matrix), "n", str(folder / matrix.node.op.name), priority=0)


def test_code_is_refused_by_default(tmp_path):
    with served(tmp_path) as (_, client):
        with pytest.raises(ValueError, match=r"none of its users' code.*--allow-code"):
            submit_waiting(client, tmp_path, cm.map_blocks(np.abs, X))
        assert client.jobs() == []


def test_allowed_code_runs_on_the_nodes(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(make_files(tmp_path))
    (tmp_path / "ranks.py").write_text(RANKS)
    (tmp_path / "row_ranks.py").write_text(NEIGHBOUR)
    with served(tmp_path, allow_code=True) as (server, _):
        monkeypatch.setenv("CUMULON_SERVER", server.url)
        monkeypatch.setenv("CUMULON_TOKEN", (tmp_path / "data" / "token").read_text())
        flags = "--out", "results", "--priority", "high", "--wait", "--json"
        job = json.loads(cli("queue", "submit", "ranks.py", *flags).out)
    assert_close(np.load(job["outputs"]["ranks"]), rankdata(X, axis=1).astype(int))
    assert os.getpid() not in np.load(job["outputs"]["pids"])


def test_code_of_another_python_is_refused(tmp_path, monkeypatch):
    with served(tmp_path, allow_code=True) as (_, client):
        monkeypatch.setattr(client_module, "PYTHON_VERSION", "3.99")
        with pytest.raises(ValueError, match=r"comes from Python 3\.99"):
            submit_waiting(client, tmp_path, cm.map_blocks(np.abs, X))


def test_no_code_is_stored_so_only_its_jobs_fail_at_a_restart(tmp_path):
    doubled = cm.map_blocks(lambda rows: 2 * rows, X)
    with served(tmp_path, allow_code=True) as (_, client):
        coded = submit_waiting(client, tmp_path, doubled)
        plain = submit_waiting(client, tmp_path, cm.asarray(X) + 1)
    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").glob("*.*"))
    assert doubled.node.op.checksum.encode() in stored
    code = doubled.node.op.pickled
    assert not any(form in stored for form in (code, base64.b64encode(code)))
    with served(tmp_path, allow_code=True) as (_, client):
        assert "Submit the job again" in client.status(coded["id"])["error"]
        assert client.status(plain["id"])["state"] == "queued"
        assert submit_waiting(client, tmp_path, cm.map_blocks(np.abs, X))["state"] == "queued"
