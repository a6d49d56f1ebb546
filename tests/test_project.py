"""Packaging, the README and the experiments."""

import configparser
import json
import re
import subprocess
import sys

import pytest

from cumulon.optimizer.machines import C1_MEDIUM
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


def quick(experiment):
    command = [sys.executable, "-m", f"experiments.{experiment}", "--quick", "--json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_the_speed_benchmark_computes_the_right_results():
    rows = [row for row in quick("speed").values() if isinstance(row, dict)]
    assert [row["relative_error"] < 1e-12 for row in rows] == [True] * 5


def test_the_recovery_benchmarks_lose_and_redo_work():
    assert 0 < quick("redone_work")["worst"] < 0.5
    assert quick("coordinator_scale")["hit"]["tiles_recomputed"] > 0


def test_no_textbook_program_compiles_to_much_more_than_its_best_order():
    figures = quick("compiler")
    rows = [row for row in figures.values() if isinstance(row, dict)]
    assert len(rows) == 10
    assert all(row["compiled"] <= 1.05 * row["best"] < row["written"] for row in rows)


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_the_memory_benchmarks_run_and_agree_with_scipy():
    figures = quick("sparse_memory")
    assert figures["masked_sum"]["relative_error"] < 1e-12
    assert figures["pca"]["relative_error"] < 1e-6
    assert quick("out_of_core")["512 MiB"]["relative_error"] < 1e-14
    assert quick("long_loops")["200 iterations"]["jobs"] >= 200


def test_the_search_benchmark_finds_no_disagreement():
    figures = quick("search_speed")
    assert figures["cells_with_other_greedy_syncs_or_risk"] == 0
    assert figures["largest_relative_cost_difference"] < 1e-9


def test_the_preset_has_the_speed_that_the_fit_finds():
    fitted = quick("rsvd_saving")["125 MB/s"]["fitted_gflops"]
    assert fitted == pytest.approx(C1_MEDIUM.flops_per_second / 1e9, rel=1e-4)


def test_the_readmes_python_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert "(64, 1000)" in printed
    assert "'hits': 1" in printed
