"""The package as a user gets it: in a new environment, outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkout import commit_checkout

PACKAGES = "cumulon", "tiles", "plans", "optimizer"


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def uv(*arguments, cwd):
    return call(sys.executable, "-m", "uv", *arguments, cwd=cwd)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    pytest.importorskip("uv")
    return commit_checkout(tmp_path_factory.mktemp("source"))


def wheel(source, folder):
    uv("build", "--wheel", "--out-dir", folder / "dist", source, cwd=folder)
    return next((folder / "dist").glob("*.whl"))


def git_url(source, _):
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("make_requirement", [wheel, git_url])
def test_the_installed_package_is_whole_and_its_demo_works(make_requirement, source, tmp_path):
    uv("venv", "--python", sys.executable, "env", cwd=tmp_path)
    uv("pip", "install", "--python", "env", make_requirement(source, tmp_path), cwd=tmp_path)

    (installed,) = tmp_path.glob("env/lib/*/site-packages/cumulon")
    for name in call("git", "ls-files", *PACKAGES, cwd=source).stdout.splitlines():
        assert (installed / Path(name.removeprefix("cumulon/"))).exists(), name

    done = call(tmp_path / "env" / "bin" / "cumulon", "demo", cwd=tmp_path)
    assert done.stderr == ""
    assert re.search(r"compared 1,\d{3}\s+machine\s+types", " ".join(done.stdout.split()))
    assert "through 1 hit" in done.stdout and "agrees with NumPy" in done.stdout
    for name in ("report.html", "run.html"):
        page = (tmp_path / "cumulon-demo" / name).read_text("utf-8")
        assert "vegaEmbed" in page and "drawCharts" in page
        assert not re.search("<script[^>]* src=", page)
