import os
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cumulon.service.client import Client
from cumulon.service.execution import lease
from cumulon.service.execution.providers import LocalProvider
from cumulon.service.server import serving
from cumulon.service.storage import users
from tests.support.helpers import until

X = np.random.default_rng(0).normal(size=(40, 8))
PROGRAM = """
import cumulon as cm

def program(path: str, scale: float = 1.0):
    X = cm.load(path)
    return cm.Program(Y=scale * X.T @ X)
"""


def make_files(folder):
    folder.mkdir(exist_ok=True)
    np.save(folder / "X.npy", X)
    (folder / "p.py").write_text(PROGRAM)
    return folder


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    """A server in this process, with its own folder inside the one that it allows."""
    files, provider = make_files(tmp_path_factory.mktemp("files")), LocalProvider()
    config = replace(provider.config, max_nodes=2, idle_seconds=1000)
    config = replace(config, normal=replace(config.normal, timeout_seconds=0))
    config = replace(config, low=replace(config.low, timeout_seconds=10_000))
    with serving(files / "data", [str(files)], provider, config) as server:
        token = (files / "data" / "token").read_text()
        other = Client(server.url, users.give_token(server.records.sessions, "<i>other</i>"))
        client = Client(server.url, token)
        yield SimpleNamespace(
            **server._asdict(), files=files, token=token, client=client, other=other
        )
    if server.engine.failure:
        raise server.engine.failure


@pytest.fixture
def held(monkeypatch):
    """The leases of jobs that have started. They wait until they are taken out of it."""
    leases, open_session = [], lease.Lease.open_session

    def open_and_wait(self, run):
        session = open_session(self, run)
        leases.append(self)
        until(lambda: self not in leases or self.revoked.is_set())
        return session

    monkeypatch.setattr(lease.Lease, "open_session", open_and_wait)
    return leases


def make_certificate(folder):
    cert, key = folder / "server.pem", folder / "server.key"
    flags = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=queue"
    command = ["openssl", "req", *flags.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return {"tls_cert": cert, "tls_key": key}


@pytest.fixture(scope="session")
def postgres():
    """A real server, which listens only on a socket in a folder of its own."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if not found[-1]:
        pytest.skip("PostgreSQL is not installed")
    programs, folder = Path(found[-1]).parent, tempfile.mkdtemp(prefix="cumulon-pg-")
    # It refuses to run as root.
    as_user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}
    if as_user:
        shutil.chown(folder, "nobody")

    def run(program, *arguments):
        command = [programs / program, "-D", f"{folder}/data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **as_user)

    run(
        "initdb",
        "--no-sync",
        "--auth=trust",
        "--username=cumulon",
        "--encoding=UTF8",
        "--no-locale",
    )
    run("pg_ctl", "--wait", "-o", f"-k {folder} -c listen_addresses=''", "start")
    yield f"postgresql://cumulon@/postgres?host={folder}"
    run("pg_ctl", "--wait", "--mode=immediate", "stop")
    shutil.rmtree(folder)
