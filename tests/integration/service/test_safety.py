"""Whose outputs a job may replace, what the queue may spend, and who can read its secrets."""

import json
import os
import shutil
import sqlite3
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import cumulon as cm
from cumulon.service import server as server_module
from cumulon.service.client import Client
from cumulon.service.execution.job_outputs import JobOutputs
from cumulon.service.execution.lease import LeaseRevoked
from cumulon.service.execution.limits import ServerLimits
from cumulon.service.execution.providers import LocalProvider
from cumulon.service.server import serving
from cumulon.service.storage import users
from cumulon.service.storage.database import open_database
from cumulon.service.storage.output_versions import current_version
from cumulon.service.storage.records import Records
from cumulon.service.storage.tables import Cluster
from tests.integration.service.conftest import make_certificate
from tests.support.helpers import FIXTURES, until

ONES, TWOS = (cm.Program(Y=cm.ones(3) * value) for value in (1, 2))


def finish(client, program, out, **terms):
    job = client.wait(client.submit(program, "n", str(out), **terms)["id"])
    assert job["state"] == "done", job["error"]
    return job


def test_a_user_replaces_their_own_output_and_nobody_elses(queue):
    mine, theirs, by_hand = (queue.files / name for name in ("mine", "theirs", "by-hand"))
    finish(queue.client, ONES, mine)
    finish(queue.client, TWOS, mine)
    for folder in (theirs, by_hand):
        folder.mkdir()
    (theirs / "Y.csv").symlink_to(mine / "Y.npy")
    (theirs / "folder").symlink_to(mine)
    for out, format in [
        (mine, None),
        (mine, "parquet"),
        (f"{theirs}/../mine/.", "npz"),
        (theirs, "csv"),
        (theirs / "folder", None),
        (mine / "Y.zarr", None),
    ]:
        with pytest.raises(ValueError, match="is an output of admin's job"):
            queue.other.submit(ONES, "n", str(out), format=format)
    assert np.load(mine / "Y.npy").tolist() == [2, 2, 2]
    finish(queue.other, cm.Program(Z=cm.ones(3)), mine)
    (mine / "Y.npy").unlink()
    finish(queue.other, ONES, mine)

    (by_hand / "Y.csv").write_text("7\n")
    finish(queue.client, ONES, by_hand)
    with pytest.raises(ValueError, match="no job of yours wrote it"):
        queue.client.submit(ONES, "n", str(by_hand), format="csv")


@pytest.mark.parametrize(("format", "file"), [("npy", "Y.npy"), ("zarr", "Y.zarr/c/0")])
def test_an_output_that_was_replaced_by_hand_is_no_longer_the_jobs(queue, format, file):
    out = queue.files / f"edited-{format}"
    finish(queue.client, ONES, out, format=format)
    finish(queue.client, TWOS, out, format=format)
    (out / file).write_bytes(edited := (out / file).read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="changed since"):
        queue.client.submit(ONES, "n", str(out), format=format)
    assert (out / file).read_bytes() == edited


@pytest.mark.parametrize("name", ["Y.npy", "Y.npz"])
def test_a_file_that_appears_during_a_job_is_kept_by_it_and_by_the_next(queue, held, name):
    job = queue.client.submit(ONES, "n", str(out := queue.files / f"during-{name}"))["id"]
    until(lambda: held)
    (out / name).write_text("by hand")
    held.clear()
    assert "no job of yours wrote it" in queue.client.wait(job)["error"]
    with pytest.raises(ValueError, match="no job of yours wrote it"):
        queue.client.submit(ONES, "n", str(out))
    assert [path.read_text() for path in out.iterdir()] == ["by hand"]


def test_an_unfinished_job_holds_its_outputs_until_it_is_cancelled(queue):
    out = str(queue.files / "contested")
    waiting = queue.client.submit(ONES, "n", out, priority="low")["id"]
    for client in (queue.client, queue.other):
        with pytest.raises(ValueError, match=f"job {waiting}, which has not finished"):
            client.submit(TWOS, "n", out, format="zarr")
    queue.client.cancel(waiting)
    finish(queue.other, TWOS, out)


def test_a_job_that_would_change_its_own_input_is_refused(queue):
    """Run again after a crash, it would be applied twice."""
    finish(queue.client, ONES, out := queue.files / "counter")
    for path, name in [(out / "Y.npy", "Y"), (out, "Z"), (out / "*.npy", "Z")]:
        with pytest.raises(ValueError, match="own input"):
            queue.client.submit(cm.Program(**{name: cm.load(path) + 1}), "n", str(out))
    assert np.load(out / "Y.npy").tolist() == [1, 1, 1]


def test_a_commit_that_a_crash_cut_short_is_finished_before_any_job_starts(tmp_path):
    provider, out = LocalProvider(), tmp_path / "out"
    with serving(tmp_path / "data", [str(tmp_path)], provider, provider.config) as server:
        client = Client(server.url, (tmp_path / "data" / "token").read_text())
        client.submit(cm.Program(U=cm.ones(2), V=cm.ones(2)), "n", str(out), priority="low")
    shutil.copytree(FIXTURES / "commit-v1", out)
    server.records.add_versions(1, [current_version(str(out / "U.npy"))])
    with serving(tmp_path / "data", [str(tmp_path)], provider, provider.config):
        assert np.array_equal(np.load(out / "U.npy"), np.load(out / "V.npy"))


@pytest.mark.parametrize(
    ("store", "format", "is_edited"),
    [("", "npy", False), ("memory:/", "parquet", False), ("memory:/", "npy", True)],
)
def test_outputs_that_were_saved_just_before_a_crash_are_the_jobs_own(
    store, format, is_edited, tmp_path, monkeypatch
):
    def crash(_):
        server.engine.stopping.set()
        raise LeaseRevoked

    provider, out = LocalProvider(), f"{store}{tmp_path}/out"
    arguments = tmp_path / "data", [f"{store}{tmp_path}"], provider, provider.config
    with monkeypatch.context() as patch, serving(*arguments) as server:
        patch.setattr(JobOutputs, "after_commit", crash)
        client = Client(server.url, token := (tmp_path / "data" / "token").read_text())
        job = client.submit(ONES, "n", out, format=format, priority="high")["id"]
        server.engine.stopping.wait()
    if is_edited:
        cm.run(TWOS, out=out)
    with serving(*arguments) as server:
        assert Client(server.url, token).wait(job)["state"] == ("failed" if is_edited else "done")
    assert cm.load(f"{out}/Y.{format}").sum().compute() == (6 if is_edited else 3)


@pytest.mark.parametrize("is_edited", [False, True])
def test_outputs_of_a_database_of_version_1_keep_their_owner_and_its_folder_is_closed(
    is_edited, tmp_path
):
    (data := tmp_path / "data").mkdir()
    (out := tmp_path / "a").mkdir()
    np.save(out / "Y.npy", np.zeros(3))
    script = (FIXTURES / "queue-v1.sql").read_text().replace("/srv/team", str(tmp_path))
    (database := sqlite3.connect(data / "queue.db")).executescript(script)
    [(finished,)] = database.execute("SELECT finished FROM jobs WHERE id = 1")
    os.utime(out / "Y.npy", (finished, finished + 60 * is_edited))
    (data / "work").mkdir()
    for path in (data, data / "work", data / "queue.db"):
        path.chmod(0o775)
    with serving(data, [str(tmp_path)], provider := LocalProvider(), provider.config) as server:
        (admin := Client(server.url, "a-token")).cancel(2)
        other = Client(server.url, users.give_token(server.records.sessions, "other"))
        with pytest.raises(ValueError, match="an output of admin's job 1"):
            other.submit(ONES, "n", str(out))
        with pytest.raises(ValueError, match="changed since") if is_edited else nullcontext():
            admin.cancel(admin.submit(ONES, "n", str(out), priority="low")["id"])
        with server.records.sessions.begin() as session:
            session.get_one(Cluster, 1).cost = 1
            session.flush()
            modes = {path.name: path.stat().st_mode & 0o077 for path in (data, *data.iterdir())}
    assert {"queue.db-journal", "server.lock", "work"} < modes.keys() and not any(modes.values())


def test_a_folder_with_other_files_keeps_its_mode_and_must_not_be_writable_by_others(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    with open_database(tmp_path, None, serves=True):
        modes = [path.stat().st_mode & 0o777 for path in (tmp_path, tmp_path / "queue.db")]
    assert modes == [0o755, 0o600]
    tmp_path.chmod(0o775)
    with pytest.raises(OSError, match="a folder of its own"), open_database(tmp_path, None, True):
        pass


def test_at_its_limit_the_queue_holds_its_jobs_until_the_limit_is_raised(tmp_path, held):
    # The job goes on from a work directory.
    limits = ServerLimits(seconds_without_workdir=0)
    provider = LocalProvider()
    config = replace(provider.config, max_nodes=1, heartbeat_seconds=0.05)

    @contextmanager
    def server_with(max_total_cost):
        provider.max_total_cost = max_total_cost
        with serving(tmp_path / "data", [str(tmp_path)], provider, config, limits=limits) as server:
            yield server, Client(server.url, (tmp_path / "data" / "token").read_text())
        assert server.engine.failure is None

    def assert_held(client):
        assert "its limit of $10.00" in until(lambda: client.status(job)["error"])
        assert client.status(job)["state"] == "queued"
        with pytest.raises(RuntimeError, match="higher --max-total-cost"):
            client.submit(ONES, "n", str(tmp_path / "more"))

    with server_with(10) as (server, client):
        job = client.submit(ONES, "n", str(tmp_path / "out"), priority="high")["id"]
        cluster = until(lambda: held)[0]._cluster
        # Other clusters have spent all but a minute of this one.
        cost = 10 - provider.node_price / 60
        server.records.add_cluster("low", {}, 0, cost=cost, has_ended=True)
        assert_held(client)
        until(lambda: not any(each.is_alive for each in cluster._processes))
    with server_with(10) as (server, client):
        assert_held(client)
        assert (tmp_path / "data" / "work" / str(job)).is_dir()
        assert server.records.total_cost() <= 10
    held.clear()
    with server_with(11) as (_, client):
        until(lambda: held).clear()
        assert [client.wait(job)[key] for key in ("state", "error")] == ["done", None]


def test_time_that_a_crashed_server_did_not_see_is_charged(tmp_path):
    provider = LocalProvider()
    provider.orphan_seconds, provider.max_total_cost = 1800, 5
    with open_database(tmp_path / "data", None, serves=True) as sessions:
        Records(sessions).add_cluster("low", {}, 1000, cost=1, hourly_cost=8)
    for _ in range(2):
        with serving(tmp_path / "data", [str(tmp_path)], provider, provider.config) as server:
            assert server.records.total_cost() == 1 + 8 / 2
            client = Client(server.url, (tmp_path / "data" / "token").read_text())
            with pytest.raises(RuntimeError, match=r"has spent \$5.00"):
                client.submit(ONES, "n", str(tmp_path / "out"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cloud", "ec2.toml", "--machine", "c7i.2xlarge"], "--max-total-cost"),
        (["--host", "0.0.0.0"], "in clear"),
        (["--host", ""], "in clear"),
        (["--host", "queue.invalid"], "in clear"),
        (["--tls-cert", os.devnull], "PEM"),
        (["--database", "postgresql://me:secret@/db"], "CUMULON_DATABASE"),
        (["--database", "postgresql:///db?password=secret"], "CUMULON_DATABASE"),
    ],
)
def test_a_server_that_would_be_unsafe_does_not_start(flags, message, cli, monkeypatch):
    monkeypatch.setattr(server_module, "open_database", lambda *_, **__: pytest.fail("it started"))
    done = cli("queue", "serve", *flags)
    assert (done.status, message in done.err, "secret" in done.err) == (2, True, False)


def test_the_server_speaks_tls_and_the_client_checks_its_certificate(tmp_path, monkeypatch):
    provider, tls = LocalProvider(), make_certificate(tmp_path)
    with serving(tmp_path / "data", [], provider, provider.config, **tls) as server:
        token = (tmp_path / "data" / "token").read_text()
        with pytest.raises(RuntimeError, match="certificate verify failed"):
            Client(server.url, token, retry_seconds=0).jobs()
        monkeypatch.setenv("SSL_CERT_FILE", str(tls["tls_cert"]))
        assert Client(server.url, token).jobs() == []


@pytest.mark.parametrize("host", ["queue.invalid", "192.0.2.1:80", "localhost.invalid", "[::]"])
def test_the_client_takes_no_plain_http_to_another_host(host):
    # Making a client sends nothing.
    with pytest.raises(ValueError, match="in clear"):
        Client(f"http://{host}", "token")
    assert Client(host, "token")._server == f"https://{host}"


def test_the_token_follows_no_redirect_and_takes_no_proxy(monkeypatch):
    seen = []

    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(302 if self.path == "/jobs" else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"jobs": []}).encode())

    with HTTPServer(("127.0.0.1", 0), Redirecting) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("http_proxy", url := f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setenv("no_proxy", "")
        Client(url, "token").jobs()
        http.shutdown()
    # A proxy would be asked for whole URLs.
    assert seen == [("/jobs", "Bearer token"), ("/elsewhere", None)]
