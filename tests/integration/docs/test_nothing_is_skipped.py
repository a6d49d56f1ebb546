"""Each block of the manual is owed by a test, which fails unless it runs all of the block."""

import re

import pytest

from tests.integration.docs import test_pages, test_slow_blocks
from tests.integration.docs.reader import PAGES, SLOW_BLOCKS, Reader, blocks_of
from tests.integration.docs.terminal import CommandFailed
from tests.support.helpers import ROOT


def test_the_reader_sees_every_block():
    assert not re.search("```|~~~", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    assert set((ROOT / "docs").rglob("*.md")) <= set(PAGES.values())
    for name, page in PAGES.items():
        assert len(re.findall("```|~~~", page.read_text("utf-8"))) == 2 * len(blocks_of(name)), name
        assert {kind for kind, _ in blocks_of(name)} <= {"sh", "python", "toml", "yaml", "text", ""}


def test_every_page_with_code_has_a_test_that_reads_it():
    for name in filter(blocks_of, PAGES):
        test = getattr(test_pages, f"test_{name.lower().replace('-', '_')}")
        assert "reader" in test.__code__.co_varnames[: test.__code__.co_argcount]
        assert {mark.name for mark in getattr(test, "pytestmark", [])} <= {"broad"}


def test_each_block_that_is_left_to_a_slow_test_has_one():
    assert {name for name in vars(test_slow_blocks) if name.startswith("test_")} == {*SLOW_BLOCKS}
    for name, (page, markers) in SLOW_BLOCKS.items():
        code = getattr(test_slow_blocks, name).__code__
        assert "reader" in code.co_varnames[: code.co_argcount]
        for marker in markers:
            assert sum(marker in text for _, text in blocks_of(page)) == 1, (page, marker)


def test_a_block_that_is_left_out_or_cut_short_is_reported(cli, monkeypatch):
    texts = "A=1\n", "B=1\nC=1\n", "cumulon nonsense\nD=1\n", "E=1\n", "F=1\n"
    reader = Reader(blocks := [("sh", text) for text in texts], cli, monkeypatch)
    reader.leave("A=")
    reader.rehearse("B=", without="C=")
    with pytest.raises(CommandFailed):
        reader.run("nonsense", last_may_say="nonsense")
    reader.run("E=")
    assert reader.not_run(blocks) == [text for text in texts if text != "E=1\n"]


def test_a_statement_that_never_runs_is_reported(cli, monkeypatch):
    blocks = [("python", "def f(x):\n    if x:\n        return 1\n    return 2\n")]
    (reader := Reader(blocks, cli, monkeypatch)).run_all()
    assert reader.page.f(True) == 1
    assert reader.not_run(blocks) == ["return 2"]


@pytest.mark.parametrize("line", ["pip install .", "make demo", "sky launch"])
def test_the_reader_refuses_a_line_that_it_cannot_run(line, cli, monkeypatch):
    reader = Reader([("sh", line), ("sh", line + " 2")], cli, monkeypatch)
    with pytest.raises(AssertionError, match="needs a terminal"):
        reader.run()
    with pytest.raises(AssertionError, match="must be run"):
        reader.take(line)


def test_the_make_targets_in_sentences_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for page in PAGES.values():
        assert set(re.findall(r"`make ([\w-]+)`", page.read_text("utf-8"))) <= set(targets)
