"""Packaging, the Makefile and start-up."""

import configparser
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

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


def test_no_modules_import_each_other_in_a_circle():
    """Unlike import-linter's contracts, this also sees a circle through a package's __init__."""
    graph = grimp.build_graph("cumulon", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 300


@pytest.mark.parametrize("page", ["architecture.md", "design.md"])
def test_the_files_that_the_guides_name_exist(page):
    paths = re.findall(r"`([\w/]+/\w+\.pyi?)`", (ROOT / "docs" / page).read_text("utf-8"))
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "cumulon" / p).exists())]
    assert paths and not missing


def test_make_experiments_runs_every_one_and_the_manual_names_each():
    made = subprocess.check_output(["make", "--dry-run", "experiments"], cwd=ROOT, text=True)
    manual = " ".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    modules = (ROOT / "experiments").glob("*.py")
    names = {
        path.stem for path in modules if re.search("^(def )?main", path.read_text("utf-8"), re.M)
    }
    assert names - {"build_catalog"} <= set(re.findall(r"\w+", made))
    assert names == set(re.findall(r"experiments\.(\w+)", manual))


def test_importing_cumulon_and_its_commands_loads_nothing_slow():
    code = "import sys, cumulon.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {
        "dask",
        "matplotlib",
        "numba",
        "pandas",
        "pyarrow",
        "scipy",
        "sympy",
        "zarr",
    }
