"""Running totals, products and counts."""

import numpy as np
import pytest

import cumulon as cm
from cumulon.language.needed_values import planning
from cumulon.language.routines.indexed import MAX_CHECKED_STEPS
from tests.support.helpers import assert_close, hand_plan

EXTREMES = np.minimum, np.maximum


@pytest.mark.parametrize("length", [0, 1, 1024, 1025, 5000])
def test_a_scan_runs_across_segments_and_tiles(length):
    x = np.random.default_rng(length).random((length, 2)) / 100
    X, counts = cm.asarray(x), (1000 * x).astype(int)
    found = cm.compute(X.cumsum(0), (1 + X).T.cumprod(1), cm.cumsum(counts), tile=300)
    for each, expected in zip(
        found, (x.cumsum(0), (1 + x).T.cumprod(1), counts.cumsum()), strict=True
    ):
        assert_close(each, expected)


@pytest.mark.parametrize("dtype", ["f4", "i1", "u8", "?"])
def test_a_running_extreme_runs_across_segments_and_parts(dtype):
    rising = np.random.default_rng(0).random(3100) * np.arange(3100) / 30
    x = np.column_stack([rising, 110 - rising, np.maximum(rising - 70, 0)]).astype(dtype)
    x = x - 120 if dtype in ("f4", "i1") else x
    program = cm.Program(**{f.__name__: f.accumulate(cm.asarray(x)) for f in EXTREMES})
    result = cm.run(program, plan=hand_plan(program, 700, lambda _: (2, 1, 3)))
    for ufunc in EXTREMES:
        np.testing.assert_array_equal(result[ufunc.__name__], ufunc.accumulate(x), strict=True)


def test_a_running_sum_of_weights_never_falls_and_float32_is_rounded_once():
    weights = np.random.default_rng(0).random(20_000)
    weights[::1024] = 0
    assert (np.diff(cm.cumsum(weights).compute(tile=1500)) >= 0).all()
    single = weights.astype("f4")
    np.testing.assert_allclose(cm.cumsum(single).compute(), single.cumsum(dtype=float), 1e-7)


def test_a_scan_of_a_billion_elements_reads_them_twice():
    template = cm.Program(Y=cm.placeholder(10**9).cumsum()).template
    assert template.flops < 2.01e9
    assert sorted(matrix.nbytes for matrix in template.matrices)[-3] < 10**6


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "u8", "f2"])
@pytest.mark.parametrize("function", [np.cumsum, np.cumprod, np.prod])
def test_dtypes_are_numpys(function, dtype):
    x = np.array([1, 2, 3], dtype)
    found = cm.compute(*(function(cm.asarray(x), dtype=each) for each in (None, dtype)))
    assert_close(found[0], function(x))
    assert_close(found[1], function(x, dtype=dtype))


def added_twice(x):
    np.add.at(x, [0, 0], x[0])
    return x


@pytest.mark.parametrize(
    "overflowing",
    [
        lambda: cm.full(3, 2**62).cumsum(),
        lambda: cm.full(3, 100).cumsum(dtype="i1"),
        lambda: cm.full(64, 2).cumprod(),
        lambda: cm.full(2000, 3, "i1").prod(),
        lambda: added_twice(cm.asarray([2**62])),
        lambda: added_twice(cm.full(1, 50, "i1")),
    ],
)
def test_an_integer_that_does_not_fit_fails_the_run(overflowing):
    with pytest.raises(OverflowError, match=r"test_scans.py.*does not fit"):
        overflowing().compute()


def test_only_the_whole_product_must_fit():
    assert cm.prod([2**62] * 40 + [0]).compute(tile=7) == 0
    assert cm.prod([3] * 39).compute(tile=7) == 3**39


def test_bincount_finds_its_length_unless_it_is_planning_or_that_takes_long():
    x = cm.asarray([0, 3, 3]) + 1
    with planning():
        assert np.bincount(x, minlength=2).shape == (5,)
        with pytest.raises(TypeError, match="minlength"):
            np.bincount(x)
    late = x
    for _ in range(MAX_CHECKED_STEPS):
        late = -late
    short = np.bincount(late, minlength=2)
    with pytest.raises(ValueError, match=r"test_scans.py.*met 4.*minlength"):
        short.compute()
    assert np.bincount(x, minlength=2).compute().tolist() == [0, 1, 0, 0, 2]
    assert np.bincount(x[:0], minlength=1).compute().tolist() == [0]
    with pytest.raises(ValueError, match="negative"):
        np.bincount(x - 2).compute()
    with pytest.raises(TypeError, match="integers"):
        np.bincount(x / 2)
