"""Pipelines that run block by block, against NumPy, at ragged tiles and blocks."""

import pickle
import tracemalloc

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.physical.evaluation import compute_block
from cumulon.plans.physical.layout import Block
from cumulon.tiles import blocks
from cumulon.tiles.grid import Tiling
from tests.support.marks import seeds

FORMULAS = [
    lambda xp, A, B, row, column: xp.exp(-(((A - row) / column) ** 2)),
    lambda xp, A, B, row, column: (A - row * 2) * B + (row * 2 + 1),
    lambda xp, A, B, row, column: xp.where(row < A, B, column) + 1,
    lambda xp, A, B, row, column: (column - row) * 3,
    lambda xp, A, B, row, column: (A > 0) & (column > B),
    lambda xp, A, B, row, column: xp.clip(A * 9, -5, 5).astype("int16") * 3 + (B > 0),
    lambda xp, A, B, row, column: xp.maximum(column @ row, A) - column @ row * B,
    lambda xp, A, B, row, column: xp.log(A + 2.5) * B[:1, :1],
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 12)
    monkeypatch.setattr(blocks, "CROSSWISE_ELEMENTS", 12)
    monkeypatch.setattr(blocks, "CROSSWISE_ROWS", 4)


@pytest.mark.parametrize("seed", seeds(240, quick=24))
def test_steps_and_reductions_in_blocks_are_numpys(seed, small_blocks):
    rng, formula = np.random.default_rng(seed), FORMULAS[seed % len(FORMULAS)]
    rows, columns = rng.permutation([rng.choice([1, 2, 5, 17]), rng.integers(14, 40)])
    dtype, shapes = rng.choice(["f4", "f8"]), [(rows, columns)] * 2 + [(1, columns), (rows, 1)]
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    lazy = [cm.asarray(a.T.copy()).T if rng.random() < 0.5 else cm.asarray(a) for a in arrays]
    folds = [("copy", {})] + [
        (name, {"axis": axis}) for name in ("sum", "max", "all") for axis in (0, 1, None)
    ]
    for at in [*rng.choice(len(folds), 3, replace=False).tolist(), 0]:
        name, options = folds[at]
        with np.errstate(all="ignore"):
            expected = getattr(formula(np, *arrays), name)(**options)
        program = cm.Program(Y=getattr(formula(cm, *lazy), name)(**options), rewrite=False)
        found = cm.run(program, tile=int(rng.choice([13, 40])))["Y"]
        assert found.dtype == expected.dtype
        error = 300 * np.finfo(dtype).eps
        np.testing.assert_allclose(found, expected, rtol=error, atol=error)


def test_a_fault_in_one_block_is_raised_or_discarded_as_in_a_whole_tile(small_blocks):
    a, b = np.arange(90).reshape(9, 10), np.ones((9, 10), int)
    b[7, 3] = 0
    A, B = cm.asarray(a), cm.asarray(b)
    with pytest.raises(OverflowError, match="divided by zero"):
        (A // B + 1).compute()
    for divisor, lazy in ((b, B), (b[7:8], cm.asarray(b[7:8]))):
        found = cm.where(lazy != 0, (A + 100 // lazy) * 0.5, -1).compute()
        assert np.array_equal(found, np.where(divisor != 0, (a + 100) * 0.5, -1))
    with pytest.raises(OverflowError, match="does not fit"):
        (cm.asarray(np.full((9, 10), 2**61)) + 1).sum().compute()


def test_a_reduced_pipeline_never_makes_a_whole_tile():
    x, X = np.random.default_rng(0).random((4000, 250)), cm.placeholder((4000, 250))
    template = cm.Program(Y=cm.exp(-((X - 1) ** 2)).sum()).template
    (job,), tiling = template.jobs, Tiling.fixed(template.lengths, 4000)
    tracemalloc.start()
    ((_, total),) = compute_block(job, tiling, 1, Block.of(0, [(0, 0)]), lambda *_: lambda: x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total.item() == pytest.approx(np.exp(-((x - 1) ** 2)).sum(), rel=1e-13)
    assert peak_bytes < x.nbytes / 3
    assert job.finish.memo
    assert not pickle.loads(pickle.dumps(job)).finish.memo
