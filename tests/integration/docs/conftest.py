import shutil
from pathlib import Path

import pytest

import cumulon as cm
from cumulon.cli.main import cumulon
from cumulon.cli.program_file import load_program
from tests.integration.cloud.conftest import aws  # noqa: F401
from tests.integration.docs.reader import PAGES, SLOW_BLOCKS, Reader, blocks_of, blocks_owed_by
from tests.support.helpers import ROOT, price_records, write_history

PROGRAM = """
import cumulon as cm

X = cm.random.normal(size=(40, 8), seed=0)
program = cm.Program(Y=X.T @ cm.tanh(X))
"""
RECORDS = price_records([0, 100, 101, 400], [0.02, 0.9, 0.03, 0.02], "us-east-1b")
CLOUD_FILE = 'region = "us-east-1"\ninstance_profile = "cumulon-nodes"'
ALREADY_DONE = "its state is done"
"""The queue's second job may be over before it is cancelled."""
SMALL_SEARCH = {"simulations": 100, "max_transient": 2}


@pytest.fixture
def reader(request, cli, monkeypatch, blank_charts):
    """Of the page that the test is named after, or that `SLOW_BLOCKS` gives it."""
    Path("FILE").write_text(PROGRAM)
    write_history(Path("history.json"), RECORDS)
    shutil.copytree(ROOT / "examples", "examples")
    test = request.node.name
    if test in SLOW_BLOCKS:
        page = SLOW_BLOCKS[test][0]
    else:
        page = {name.lower().replace("-", "_"): name for name in PAGES}[test.removeprefix("test_")]
    # The page on planning searches the whole catalogue, so these need not.
    few_types = {"machine": "c7g.8xlarge"} if page in ("README", "tutorial") else {}
    defaults = {
        "plan": SMALL_SEARCH | few_types,
        "backtest": SMALL_SEARCH | {"folds": 1, "runs": 10},
    }
    monkeypatch.setitem(cumulon.context_settings, "default_map", defaults)
    reader = Reader(blocks_of(page), cli, monkeypatch)
    vars(reader.page).update(cm=cm, program=load_program(Path("FILE"), []))
    yield reader
    reader.end_servers()
    assert not reader.not_run(blocks_owed_by(test, page))
    for done in reader.done:
        assert "Traceback" not in done.err and "distributed" not in done.err
