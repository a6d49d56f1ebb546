"""Kills the queue's server again and again. Every accepted job must still finish, once."""

import os
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import select

import cumulon as cm
from cumulon.cli.main import main as cumulon_main
from cumulon.service.client import Client
from cumulon.service.execution.engine import Engine
from cumulon.service.execution.managed_cluster import ManagedCluster
from cumulon.service.storage.database import open_database
from cumulon.service.storage.records import Records
from cumulon.service.storage.tables import Attempt, Cluster, Job
from tests.support import preloaded
from tests.support.processes import processes_left

RETRY_SECONDS = 200.0


def _serve(moment: str, *arguments: str) -> None:
    """It kills itself "before STEP" or "after STEP", or after so many seconds."""

    def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    when, _, step = moment.partition(" ")
    if step:
        owner, name = step.split(".")
        kind = {"Engine": Engine, "ManagedCluster": ManagedCluster, "Records": Records}[owner]
        method = getattr(kind, name)

        def fatal(*given: Any, **named: Any) -> None:
            if when == "after":
                method(*given, **named)
            die()

        setattr(kind, name, fatal)
    elif moment:
        threading.Timer(float(moment), die).start()
    cumulon_main(["queue", "serve", *arguments])


def survive(folder: Path, database: str | None, moments: Sequence[str], jobs: int) -> Counter[str]:
    """One server for each moment, then one that is left alone. Counts whatever goes wrong."""
    (files := folder / "files").mkdir()
    (scratch := folder / "tmp").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "q.toml").write_text("idle_seconds = 1\n[normal]\ntimeout_seconds = 0")
    flags = [
        f"--data={folder}/data",
        f"--allow={files}",
        f"--port={port}",
        f"--settings={folder}/q.toml",
    ]
    code = f"import sys, {__spec__.name} as this; this._serve(*sys.argv[1:])"

    def use(number: int) -> dict[str, Any]:
        while not (token := folder / "data" / "token").exists():
            time.sleep(0.05)
        client = Client(f"127.0.0.1:{port}", token.read_text(), RETRY_SECONDS)
        program = cm.Program(Y=cm.full((300, 300), float(number)) @ cm.ones((300, 300)))
        return client.wait(client.submit(program, str(number), str(files / str(number)))["id"])

    found: Counter[str] = Counter()
    with ThreadPoolExecutor(jobs) as threads:
        users = [threads.submit(use, number) for number in range(jobs)]
        for moment in [*moments, ""]:
            command = [*preloaded.python(), "-c", code, moment, *flags]
            environment = os.environ | {"TMPDIR": str(scratch), "CUMULON_DATABASE": database or ""}
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
                assert server.stdout
                server.stdout.readline()
                while server.poll() is None and not all(user.done() for user in users):
                    time.sleep(0.05)
                server.send_signal(signal.SIGKILL if moment else signal.SIGTERM)
            found["kills" if moment else "bad exits"] += bool(moment) or server.returncode != 130
    for number, user in enumerate(users):
        job = user.result()
        found["jobs"] += (
            job["state"] == "done" and (np.load(job["outputs"]["Y"]) == 300 * number).all()
        )
    with open_database(folder / "data", database, serves=False) as sessions, sessions() as session:
        found["extra jobs"] = len(session.scalars(select(Job.id)).all()) - jobs
        finishes = Counter(session.scalars(select(Attempt.job_id).filter_by(outcome="done")))
        found["not finished once"] = jobs - list(finishes.values()).count(1)
        found["open clusters"] = len(
            session.scalars(select(Cluster.id).filter_by(has_ended=False)).all()
        )
    found["processes left"] = processes_left(scratch, 30)
    return +found
