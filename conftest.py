"""What the tests share with the examples in the package's docstrings."""

import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

import cumulon as cm

# Alembic runs the first itself, and the others only stand for modules of the language.
collect_ignore = ["cumulon/service/storage/migrations", "cumulon/linalg.py", "cumulon/random.py"]


@pytest.fixture(scope="session", autouse=True)
def no_real_cloud(tmp_path_factory):
    """A test that starts no mock gets a loopback port of our own, where nothing listens."""
    with socket.socket() as unheard, pytest.MonkeyPatch.context() as patch:
        unheard.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{unheard.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "XDG_DATA_HOME": str(tmp_path_factory.mktemp("data")),
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def no_saved_facts(no_real_cloud):
    """The prices, quotas and profiles that one test saves must not reach the next one's plans."""
    yield
    shutil.rmtree(Path(os.environ["XDG_DATA_HOME"], "cumulon"), ignore_errors=True)


@pytest.fixture(autouse=True)
def doctest_setting(request):
    """An example has `cm` and `np` in scope, and an empty working folder."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(cm=cm, np=np)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
