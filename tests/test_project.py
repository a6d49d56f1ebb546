"""Packaging and the README."""

import configparser
import re
import subprocess
import sys

from tests.support import ROOT


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = set()
    for top in ("cumulon", "tiles", "plans", "optimizer"):
        for init in (ROOT / top).rglob("__init__.py"):
            name = ".".join(init.parent.relative_to(ROOT).parts)
            found.add(name if top == "cumulon" else f"cumulon.{name}")
    assert set(config["options"]["packages"].split()) == found


def test_the_readmes_python_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert "(64, 1000)" in printed
    assert "'hits': 1" in printed
