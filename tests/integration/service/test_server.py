"""The queue as its users meet it: real HTTP, real workers and a real browser."""

import base64
import hmac
import json
import os
import re
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from limits import RateLimitItemPerDay
from sqlalchemy import select

import cumulon as cm
from cumulon.language.graph_json import to_graph
from cumulon.service.client import MAX_SUBMISSION_BYTES, Client
from cumulon.service.execution.limits import ServerLimits
from cumulon.service.execution.providers import LocalProvider
from cumulon.service.server import serving
from cumulon.service.storage import users
from cumulon.service.storage.tables import Attempt
from tests.integration.service.conftest import X
from tests.support.helpers import assert_close, assert_pinned_keys, until

ONES = cm.Program(Y=cm.ones(3) + 1)


def ask(queue, method, path, body=None, **headers):
    connection = HTTPConnection(queue.url.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {queue.token}"} | headers
    connection.request(
        method, path, body, {k.replace("_", "-"): v for k, v in headers.items() if v}
    )
    answer = connection.getresponse()
    return answer.status, answer.read().decode()


def submission(queue, **changes):
    usual = {"key": os.urandom(8).hex(), "name": "n", "graph": to_graph(ONES), "priority": "low"}
    return json.dumps(usual | {"out": str(queue.files / "out")} | changes)


@pytest.fixture
def command(queue, cli, monkeypatch):
    monkeypatch.setenv("CUMULON_SERVER", queue.url)
    monkeypatch.setenv("CUMULON_TOKEN", queue.token + "\n")
    monkeypatch.chdir(queue.files)
    return lambda *arguments: cli("queue", *arguments)


@pytest.mark.broad
def test_a_job_saves_the_ids_of_its_input(queue):
    people = pd.DataFrame({"id": ["007", "bob", "cy"], "height": [150, 180, 181]})
    people.to_parquet(path := queue.files / "people.parquet")
    found = cm.algorithms.nearest_neighbors(cm.load(path, index_col="id"), 1)
    job = queue.client.submit(cm.Program(near=found.ids), "n", queue.files / "ids", format="csv")
    assert queue.client.wait(job["id"])["state"] == "done"
    assert (queue.files / "ids/near.csv").read_text() == "id,0\n007,bob\nbob,cy\ncy,bob\n"


def test_submit_wait_status_and_cancel(queue, command):
    submit = "submit", "p.py", "--set", "path=X.npy", "--out", "results"
    done = json.loads(command(*submit, "--priority", 1, "--wait", "--json").out)
    assert (done["state"], done["user"]) == ("done", "admin")
    assert_pinned_keys("queue job", done)
    assert_pinned_keys("queue status", json.loads(command("status", "--json").out))
    assert_close(np.load(done["outputs"]["Y"]), X.T @ X)
    assert done["submitted"] < done["promised_finish"]
    assert "cannot be cancelled: its state is done" in command("cancel", done["id"]).err

    waiting = json.loads(command(*submit, "--priority", "LOW", "--json").out)
    assert json.loads(command("status", waiting["id"], "--json").out)["state"] == "queued"
    with pytest.raises(ValueError, match="only they can cancel it"):
        queue.other.cancel(waiting["id"])
    assert "cancelled" in command("cancel", waiting["id"]).out
    assert all(word in command("status").out for word in ("done", "cancelled", "p.py"))
    for arguments, message in [
        ((*submit, "--priority", "low", "--deadline", "0.1s"), "cannot be met"),
        ((*submit, "--deadline", 5), "with its unit"),
        ((*submit, "--priority", "urgent"), "low, normal, high"),
        (("status", 999), "no job 999"),
    ]:
        refused = command(*arguments)
        assert (refused.status, message in refused.err) == (2, True), refused.err


def test_a_job_that_raises_fails_with_its_authors_line(queue, command):
    (queue.files / "bad.py").write_text(
        "import cumulon as cm\nprogram = cm.Program(Y=cm.linalg.inv(cm.zeros((2, 2))))"
    )
    failed = command("submit", "bad.py", "--out", "none", "--wait")
    assert (failed.status, "bad.py:2" in failed.err) == (1, True)


def test_a_loop_that_overruns_warns_its_author_and_teaches_the_model_nothing(queue, command):
    (queue.files / "slow.py").write_text(
        "import cumulon as cm\n"
        "x = cm.iterate(lambda x: x + 1, cm.ones(2), 99, lambda _, x: x[0] < 0, expected_iter=2)\n"
        "program = cm.Program(x=x.state)"
    )
    learned = len(queue.engine.model._runs)
    assert "did not converge" in command("submit", "slow.py", "--out", "slow", "--wait").err
    assert len(queue.engine.model._runs) == learned


@pytest.mark.broad
def test_twenty_clients_at_once_lose_and_duplicate_nothing(queue):
    def submit(n):
        program = cm.Program(Y=cm.load(queue.files / "X.npy") * n)
        client = Client(queue.url, queue.token)
        return client.wait(
            client.submit(program, f"crowd {n}", str(queue.files / f"crowd{n}"))["id"]
        )

    with ThreadPoolExecutor(20) as threads:
        jobs = list(threads.map(submit, range(20)))
        twins = threads.map(
            lambda body: ask(queue, "POST", "/jobs", body), [submission(queue)] * 20
        )
    (twin,) = {json.loads(answer)["id"] for _, answer in twins}
    queue.client.cancel(twin)
    listed = [job["name"] for job in queue.client.jobs() if job["name"].startswith("crowd")]
    assert sorted(listed) == sorted(f"crowd {n}" for n in range(20))
    assert all(np.array_equal(np.load(job["outputs"]["Y"]), X * n) for n, job in enumerate(jobs))


def test_a_running_job_is_cancelled_and_one_that_loses_its_node_starts_again(queue, held):
    job = queue.client.submit(ONES, "doomed", str(queue.files / "cancelled"))["id"]
    until(lambda: held)
    assert queue.client.status(job)["state"] == "running"
    assert queue.client.cancel(job)["state"] == "cancelled"
    held.clear()

    job = queue.client.submit(ONES, "hit", str(queue.files / "hit"))["id"]
    os.kill(until(lambda: held)[0].nodes[0].pid, signal.SIGKILL)
    for _ in range(2):
        until(lambda: held).clear()
    assert np.load(queue.client.wait(job)["outputs"]["Y"]).tolist() == [2, 2, 2]
    assert not list((queue.files / "cancelled").iterdir())


def test_a_lost_cluster_costs_its_jobs_one_attempt_at_most(queue, held):
    jobs = [queue.client.submit(ONES, "n", str(queue.files / f"lost{n}"))["id"] for n in range(4)]
    cluster = until(lambda: held)[0]._cluster
    cluster._processes[0].kill()
    while not all(queue.client.status(job)["finished"] for job in jobs):
        held[:] = [each for each in held if each._cluster is cluster]
        time.sleep(0.05)
    assert [queue.client.status(job)["state"] for job in jobs] == ["done"] * 4
    with queue.records.sessions() as session:
        attempts = session.scalars(select(Attempt.job_id).where(Attempt.job_id.in_(jobs))).all()
    assert max(map(attempts.count, jobs)) == 2


def test_a_job_is_stopped_at_the_limit_of_its_time(queue, held):
    job = queue.client.submit(ONES, "endless", str(queue.files / "endless"))["id"]
    until(lambda: held)[0].began -= 10**6
    assert "the queue's limit of 24.0 h" in queue.client.wait(job)["error"]


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/"),
        ("GET", "/jobs"),
        ("GET", "/jobs/1"),
        ("POST", "/jobs"),
        ("POST", "/jobs/1/cancel"),
    ],
)
def test_every_route_needs_a_token_and_a_browsers_password_only_reads(queue, method, path):
    gone = users.give_token(queue.records.sessions, "gone")
    users.remove_user(queue.records.sessions, "gone")
    for wrong in ("", "Bearer ", "Bearer wrong", f"Bearer {gone}", "Basic !!"):
        assert ask(queue, method, path, Authorization=wrong)[0] == 401
    basic = "Basic " + base64.b64encode(f"x:{queue.token}".encode()).decode()
    assert (ask(queue, method, path, Authorization=basic)[0] == 401) == (method == "POST")


def test_tokens_are_stored_hashed_and_the_server_listens_on_loopback(queue):
    dump = "".join(sqlite3.connect(queue.files / "data" / "queue.db").iterdump())
    assert "admin" in dump and queue.token not in dump
    assert (queue.files / "data" / "token").stat().st_mode & 0o077 == 0
    assert queue.url.startswith("http://127.0.0.1:")


def test_no_path_leads_outside_the_allowed_folders(queue, tmp_path):
    files, outside = queue.files, tmp_path
    np.save(outside / "S.npy", X)
    (files / "folder").mkdir()
    (files / "link").symlink_to(outside)
    (files / "folder" / "S.npy").symlink_to(outside / "S.npy")
    graph = to_graph(cm.Program(Y=cm.load(files / "X.npy")))
    for path in [
        outside / "S.npy",
        f"{files}/../{outside.name}/S.npy",
        f"{files}-beside/S.npy",
        *(
            files / name
            for name in ("link/S.npy", "folder", "fold*/*.npy", "data/token", "d*/token")
        ),
        f"file://{outside}/S.npy",
        "memory://S.npy",
        "X.npy",
    ]:
        graph["nodes"][0]["values"]["path"] = str(path)
        assert ask(queue, "POST", "/jobs", submission(queue, graph=graph))[0] == 403, path
    for out in (
        outside,
        files / "link" / "new",
        files / ".." / "new",
        files / "data",
        "memory://o",
    ):
        assert ask(queue, "POST", "/jobs", submission(queue, out=str(out)))[0] == 403, out
    assert [path.name for path in outside.iterdir()] == ["S.npy"]


def test_an_oversized_or_malformed_submission_is_refused(queue):
    before = len(queue.client.jobs())
    assert ask(queue, "POST", "/jobs", Content_Length=str(MAX_SUBMISSION_BYTES + 1))[0] == 413
    with pytest.raises(cm.CumulonError, match="Save them in an allowed folder"):
        queue.client.submit(cm.Program(Y=np.zeros(MAX_SUBMISSION_BYTES // 8)), "big", "out")
    powers = sum(cm.linalg.matrix_power(cm.ones((2, 2)), n) for n in (6000, 6001))
    endless = cm.iterate(lambda x: x @ x, cm.ones((10_000, 10_000)), 10**6).state
    for body, status in [
        (b"\x80\x04not json", 400),
        ("[" * 100_000, 400),
        (submission(queue, graph={"nodes": "print()"}), 400),
        (submission(queue, name="a\x1b[2J"), 400),
        (submission(queue, name="\ud800"), 400),
        (submission(queue, format="exe"), 400),
        (submission(queue, graph=to_graph(cm.Program(Y=endless))), 413),
        (submission(queue, graph=to_graph(cm.Program(Y=powers))), 413),
    ]:
        assert ask(queue, "POST", "/jobs", body)[0] == status, body[:80]
    assert len(queue.client.jobs()) == before


def test_rates_and_unfinished_jobs_are_limited(tmp_path):
    limits = ServerLimits(unfinished_jobs_per_user=0, requests_per_user=RateLimitItemPerDay(3))
    data, provider = tmp_path / "data", LocalProvider()
    with serving(data, [str(tmp_path)], provider, provider.config, limits=limits) as server:
        queue = SimpleNamespace(url=server.url, token=(data / "token").read_text(), files=tmp_path)
        status, body = ask(queue, "POST", "/jobs", submission(queue))
        assert status == 429 and "unfinished jobs" in body
        assert [ask(queue, "GET", "/jobs")[0] for _ in range(3)] == [200, 200, 429]


def browse(queue, token, method="GET", path="/", body=None, **headers):
    basic = "Basic " + base64.b64encode(f"x:{token}".encode()).decode()
    return ask(queue, method, path, body, Authorization=basic, **headers)


def cancel_form(queue, token, job):
    found = re.search(f'value="{job}"><input [^>]* value="(\\w+)"', browse(queue, token)[1])
    return found and f"job={job}&proof={found[1]}"


def test_only_its_own_page_cancels_and_only_for_the_owner_or_the_admin(queue):
    ann, bob = (users.give_token(queue.records.sessions, name) for name in ("ann", "bob"))
    first, second, bobs = (
        Client(queue.url, token).submit(ONES, "n", queue.files / f"form{n}", priority="low")["id"]
        for n, token in enumerate([ann, ann, bob])
    )
    form = cancel_form(queue, ann, first)
    assert cancel_form(queue, bob, first) is None
    own_proof = hmac.new(bob.encode(), f"cancel job {first}".encode(), "sha256").hexdigest()
    for token, body, headers, status in [
        ("wrong", form, {}, 401),
        (ann, f"job={first}", {}, 403),
        (ann, f"job={first}&proof=%C3%A9", {}, 403),
        (ann, b"\xff", {}, 403),
        (ann, form.replace(f"job={first}", f"job={second}"), {}, 403),
        (ann, form, {"Sec_Fetch_Site": "same-site"}, 403),
        (ann, form + "&" + "x" * 1000, {}, 413),
        (bob, form, {}, 403),
        (bob, f"job={first}&proof={own_proof}", {}, 403),
    ]:
        answer = browse(queue, token, "POST", "/cancel", body, **headers)
        assert answer[0] == status and answer[1].startswith("<!DOCTYPE html>"), body
    assert browse(queue, ann, "GET", f"/cancel?{form}")[0] == 405
    assert {queue.client.status(job)["state"] for job in (first, second)} == {"queued"}

    assert browse(queue, ann, "POST", "/cancel", form)[0] == 303
    admins = cancel_form(queue, queue.token, bobs)
    assert browse(queue, queue.token, "POST", "/cancel", admins)[0] == 303
    queue.client.cancel(second)
    assert [(job["state"], job["error"]) for job in map(queue.client.status, (first, bobs))] == [
        ("cancelled", None),
        ("cancelled", "admin cancelled it"),
    ]


def test_the_routes_for_programs_still_refuse_in_json(queue):
    assert json.loads(browse(queue, "wrong", path="/jobs")[1]) == {
        "detail": "this needs a user's token"
    }
    assert json.loads(ask(queue, "GET", "/jobs/99999")[1]) == {"detail": "there is no job 99999"}
