"""Packaging, the Makefile and start-up."""

import configparser
import re
import subprocess
import sys

from tests.support.helpers import ROOT


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = set()
    for top in ("cumulon", "tiles", "plans", "optimizer"):
        for init in (ROOT / top).rglob("__init__.py"):
            name = ".".join(init.parent.relative_to(ROOT).parts)
            found.add(name if top == "cumulon" else f"cumulon.{name}")
    assert set(config["options"]["packages"].split()) == found


def test_make_experiments_runs_every_one_and_the_manual_names_each():
    made = subprocess.check_output(["make", "--dry-run", "experiments"], cwd=ROOT, text=True)
    manual = " ".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    modules = (ROOT / "experiments").glob("*.py")
    names = {path.stem for path in modules if re.search("def main.*quick", path.read_text("utf-8"))}
    assert names <= set(re.findall(r"\w+", made))
    assert names == set(re.findall(r"experiments\.(\w+)", manual))


def test_importing_cumulon_and_its_commands_loads_nothing_slow():
    code = "import sys, cumulon.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"dask", "matplotlib", "pandas", "pyarrow", "scipy", "sympy", "zarr"}
