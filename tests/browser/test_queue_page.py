"""The queue's page, on a real server. Finished jobs are written straight into its database."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cumulon as cm
from cumulon.service.client import Client
from cumulon.service.execution.providers import LocalProvider
from cumulon.service.server import serving
from cumulon.service.storage import users
from cumulon.service.storage.tables import Attempt, Cluster, Job
from tests.support.browser import MARKUP

pytestmark = pytest.mark.browser

NOW = time.time() // 1
LONG_PATH = "s3://team-bucket/" + "recommendations_" * 6
ANN = f"ann {MARKUP[:30]}"


def add_job(queue, name, cluster, minutes_ago, user=2, **values):
    """It took five minutes."""
    ended = NOW - 60 * minutes_ago
    usual = {"state": "done", "finished": ended, "promised": ended + 60, "submitted": ended - 400}
    usual |= {"priority": "normal", "graph": {}, "estimates": {}, "out": "/srv/results"}
    job = Job(user_id=user, key=name, name=name, **usual | values)
    if job.state == "done":
        job.outputs = job.outputs or {"Y": "/srv/results/Y.npy"}
    with queue.records.sessions.begin() as session:
        session.add(job)
        session.flush()
        times = {"started": ended - 300, "ended": job.finished}
        outcome = job.finished and job.state
        session.add(
            Attempt(
                job_id=job.id, cluster_id=cluster, nodes=2, machine="", outcome=outcome, **times
            )
        )
    return job.id


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    files, provider = tmp_path_factory.mktemp("files"), LocalProvider()
    config = replace(provider.config, low=replace(provider.config.low, timeout_seconds=10_000))
    with serving(files / "data", [str(files)], provider, config) as server:
        token = users.give_token(server.records.sessions, ANN)
        queue = SimpleNamespace(**server._asdict(), files=files, client=Client(server.url, token))
        queue.sign_in = {"http_credentials": {"username": "any", "password": token}}
        with server.records.sessions.begin() as session:
            for launched, seen, cost in ((4000, 1500, 3.0), (1300, 0, 1.0)):
                times = {"launched": NOW - launched, "seen": NOW - seen, "has_ended": bool(seen)}
                session.add(Cluster(priority="normal", handle={}, cost=cost, **times))
        yield queue


@pytest.fixture(scope="module")
def jobs(queue):
    ended = NOW - 3000
    return SimpleNamespace(
        on_time=add_job(queue, "pca.py", 1, 50, finished=ended + 0.9, promised=ended + 0.1),
        late=add_job(queue, "als.py", 1, 40, promised=NOW - 2430, deadline=NOW - 2410),
        failed=add_job(queue, "broken.py", 1, 30, user=1, state="failed", error=MARKUP),
        marked_up=add_job(
            queue, MARKUP, 2, 10, warnings=[MARKUP], outputs={"Y": f"{LONG_PATH}/{MARKUP}.npy"}
        ),
        running=add_job(
            queue, "rsvd.py", 2, 0, 1, state="running", finished=None, out="s3://me:secret@b/out"
        ),
    )


def submit(queue, name, **options):
    program = cm.Program(Y=cm.ones(3) + 1)
    return queue.client.submit(program, name, queue.files / name, priority="low", **options)["id"]


def card(tab, job):
    return " ".join(tab.page.locator(f"#job-{job}").inner_text().split())


def test_the_page_answers_an_owners_questions_in_every_look(queue, jobs, visit):
    waiting = submit(queue, "waiting.py", deadline_seconds=1e6)
    tab = visit(queue.url, **queue.sign_in)
    tab.page.locator(f"#ask-{waiting}").click()
    tab.check("queue")

    assert "late" not in card(tab, jobs.on_time) and "/srv/results/Y.npy" in card(tab, jobs.on_time)
    assert "30 s later than promised" in card(tab, jobs.late)
    assert "deadline missed by 10 s" in card(tab, jobs.late)
    assert "Deadline" in card(tab, waiting) and str(queue.files) in card(tab, waiting)
    assert card(tab, jobs.marked_up).count(MARKUP) == 3 and MARKUP in card(tab, jobs.failed)
    assert "s3://b/out" in card(tab, jobs.running) and "secret" not in tab.page.content()
    assert "Cancel" not in card(tab, jobs.running)
    # One cluster has ended, with three jobs of a length. The other is up.
    assert "$1.00" in card(tab, jobs.late) and "so far" not in card(tab, jobs.late)
    assert "so far" in card(tab, jobs.marked_up)
    *shares, total = (float(cost[1:].split()[0]) for _, cost in tab.rows("users")[1:])
    assert sum(shares) == pytest.approx(total, abs=0.011) and tab.rows("users")[1][0] == ANN

    tab.page.locator(f"#confirm-{waiting}").press("Enter")
    tab.page.locator(f"#job-{waiting} .cancelled").wait_for()
    assert queue.client.status(waiting)["state"] == "cancelled" and not tab.errors


def test_a_refresh_keeps_the_readers_place_and_says_when_it_fails(queue, jobs, visit):
    waiting = submit(queue, "first.py")
    tab = visit(queue.url, **queue.sign_in)
    page = tab.page
    page.clock.install()
    # With the password in the address, as in a bookmark.
    page.goto(queue.url.replace("//", f"//any:{queue.sign_in['http_credentials']['password']}@"))

    def refresh(until):
        page.clock.run_for(10_000)
        page.locator(until).wait_for(state="attached")

    def place():
        read = page.locator(f"#job-{jobs.failed}").bounding_box()["y"]
        return pytest.approx(read, abs=1), page.evaluate("document.activeElement.id")

    page.locator(f"#ask-{waiting}").press("Enter")
    page.keyboard.press("Tab")
    page.locator(f"#job-{jobs.failed}").evaluate("job => job.scrollIntoView()")
    before = place()
    refresh(f"#job-{submit(queue, 'second.py')}")
    assert place() == before == (before[0], f"confirm-{waiting}")
    queue.client.cancel(waiting)
    refresh(f"#job-{waiting} .cancelled")
    assert place() == (before[0], f"link-job-{waiting}") and not tab.errors

    page.context.set_offline(True)
    refresh("#notice:has-text('does not answer')")
    page.context.set_offline(False)
    refresh("#notice:empty")


def test_a_wrong_token_gives_a_page(queue, visit):
    tab = visit(queue.url, http_credentials={"username": "any", "password": "wrong"})
    assert tab.response.status == 401
    assert "needs your token" in tab.page.locator("h1").inner_text()
    # The browser logs the status itself.
    tab.errors[:] = [error for error in tab.errors if "401" not in error]
    tab.check("queue-wrong-token")
