"""An integer result is the true value, or an error. Python's own integers are the oracle."""

import math
import operator

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cumulon as cm
from tests.support.eager import EagerProgram, compute_eagerly
from tests.support.helpers import hand_plan
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster
from tests.unit.language.programs import dense

MESSAGE = r"test_integers.py:\d+: .*\.astype"


def assert_true_or_refused(compute, true, dtype):
    """An error exactly if the true value does not fit."""
    limits, true = np.iinfo(dtype), np.asarray(true, object)
    if all(limits.min <= value <= limits.max for value in true.flat):
        found = dense(compute())
        assert (found.dtype, found.tolist()) == (dtype, true.tolist())
    else:
        with pytest.raises(OverflowError, match=MESSAGE) as caught:
            compute()
        assert isinstance(caught.value, cm.CumulonError)


def split_run(matrix, tile, inner):
    program = cm.Program(Y=matrix)
    plan = hand_plan(program, tile, lambda _: (2, 1, inner), primary=1, transient=1)
    return cm.run(program, SimulatedCluster(1, 1), plan=plan)["Y"]


@pytest.mark.parametrize("tile", [1, 3])
def test_a_product_of_bytes_overflows_and_the_sum_of_its_terms_does_not(tile):
    a, b = cm.full((1, 3), 100, np.uint8), cm.ones((3, 1), np.uint8)
    for result in (a @ b, (a @ b).sum(), cm.trace(a @ b), a @ b @ np.ones(1)):
        with pytest.raises(OverflowError, match=MESSAGE):
            compute_eagerly(result, tile)
    assert compute_eagerly((a * b.T).sum(), tile) == 300


def test_the_gram_matrix_of_an_int32_file_never_wraps(tmp_path):
    pd.DataFrame({"x": np.array([60000, 50000], "i4")}).to_parquet(tmp_path / "x.parquet")
    X = cm.load(tmp_path / "x.parquet")
    with pytest.raises(OverflowError, match=MESSAGE):
        (X.T @ X / 2).compute()
    assert (X.T @ X.astype(float) / 2).compute().item() == 3.05e9


ORACLES = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda a, b: a // b if b else math.inf,
    "remainder": lambda a, b: a % b if b else math.inf,
    "power": lambda a, b: a ** min(b, 70 + b % 2),
    "left_shift": lambda a, b: a << min(b, 70),
    "right_shift": lambda a, b: a >> min(b, 70),
    "gcd": math.gcd,
    "lcm": math.lcm,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda a: a * a,
}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8"])
def test_element_wise_steps_at_the_edges_of_a_dtype(name, dtype):
    ufunc, (low, high) = getattr(np, name), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    root, bits = math.isqrt(high), np.iinfo(dtype).bits
    edges = {low, low + 1, -2, -1, 0, 1, 2, bits - 1, root, root + 1, high // 2 + 1, high}
    edges = [value for value in edges if value >= low]
    seconds = [b for b in edges if b >= 0 or name not in ("power", "left_shift", "right_shift")]
    op = ufunc(*[cm.zeros(1, dtype)] * ufunc.nin).node.op
    for values in {(a, b)[: ufunc.nin] for a in edges for b in seconds}:
        true, tiles = ORACLES[name](*values), [np.array([[value]], dtype) for value in values]
        with np.errstate(all="ignore"):
            if low <= true <= high:
                assert op.apply(tiles).item() == true
            else:
                with pytest.raises(OverflowError, match="astype"):
                    op.apply(tiles)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: cm.asarray([1, 2], "u4") - 2,
        lambda: cm.asarray(sp.eye_array(9, dtype="u1")) - 1,
        lambda: cm.asarray(100 * sp.eye_array(9, dtype="i1")) * 2,
        lambda: 7 // cm.arange(3),
        lambda: cm.arange(3) % 0,
        lambda: cm.asarray([1.0, np.nan]).astype(int),
        lambda: cm.asarray([2.0**63]).astype(int),
        lambda: cm.asarray([-1]).astype("u8"),
        lambda: cm.asarray([300]).sum(dtype="i1") + cm.asarray([300, 1]).sum(dtype="i1"),
        lambda: operator.iadd(cm.ones(2, "i1"), np.array([1, 127])),
        lambda: cm.asarray(np.array([300]), "u1"),
        lambda: cm.full(2, 300.0, "i1"),
        lambda: cm.where([True, False], cm.ones(2, "u1"), -1),
        lambda: cm.linalg.matrix_power([[1, 1], [1, 0]], 92),
    ],
)
def test_what_numpy_would_wrap_names_the_line_and_astype(mistake):
    with pytest.raises(OverflowError, match=MESSAGE):
        mistake().compute(tile=2)


def test_values_at_the_edge_pass():
    assert cm.asarray([-128.9, 127.9]).astype("i1").compute().tolist() == [-128, 127]
    assert cm.linalg.matrix_power([[1, 1], [1, 0]], 91).compute()[0, 0] == 7540113804746346429
    assert cm.arange(255, 256, dtype="u1").compute().tolist() == [255]
    with pytest.raises(OverflowError, match="0 to 256 does not fit uint8"):
        cm.arange(257, dtype="u1")


@pytest.mark.parametrize("dtype", [slow("i1"), "i8", "u8"])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("seed", range(3))
def test_only_the_total_must_fit_at_any_tile_and_split(dtype, kind, seed):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    size = math.isqrt(limits.max) // [3, 1, 1][seed]
    a, b = rng.integers(-size * (limits.min < 0), size, (2, 6, 5), dtype, endpoint=True)
    if limits.min and seed == 1:
        # Terms of any size that cancel, far apart.
        a[:5], b[1:4] = limits.max, 0
        b[0], b[4] = limits.max, -limits.max
    a[rng.random(a.shape) < 0.6 * (seed != 1)] = 0
    A, B, x, y = cm.asarray(kind(a)), cm.asarray(kind(b)), a.astype(object), b.astype(object)
    for lazy, true in [
        (A.T @ B, x.T @ y),
        (A.T @ A, x.T @ x),
        (B.T.sum(1, dtype, keepdims=True), y.T.sum(1, keepdims=True)),
        (cm.matmul(A.T, B, split=(1, 1, 2)).T, y.T @ x),
    ]:
        for tile, inner in [(3, 1), (2, 3)]:
            assert_true_or_refused(lambda: split_run(lazy, tile, inner), true, dtype)  # noqa: B023


@pytest.mark.parametrize("dtype", ["i1", "i8"])
@pytest.mark.parametrize("last", [0, 1])
def test_partial_sums_that_do_not_fit_survive_a_hit_and_a_work_directory(dtype, last, tmp_path):
    high = np.iinfo(dtype).max
    rows = np.array([[high, high, high, -high, -high, last], [1, 2, 3, 4, 5, 6]], dtype)
    program = cm.Program(Y=cm.asarray(rows).sum(1, dtype, keepdims=True))
    plan = hand_plan(program, 1, lambda _: (1, 1, 3))

    def run():
        return cm.run(program, SimulatedCluster(1, 2), plan=plan, hit_at=0.5, workdir=tmp_path)["Y"]

    assert_true_or_refused(run, [[high + last], [21]], dtype)


@pytest.mark.parametrize("tile", [2, 12])
@pytest.mark.parametrize("corner", [1, 2**40])
def test_a_mask_checks_its_own_entries_only(tile, corner):
    w, m = np.full((12, 2), 3), np.eye(12, dtype=int)
    m[:4, :4], m[11, 11], w[11], w[0] = 1, 0, 2**40, corner
    M, W, exact = cm.asarray(sp.csr_array(m)), cm.asarray(w), w.astype(object) @ w.T.astype(object)
    lazy = M * (1000 // (W @ (W.T + 0)))
    assert "mask" in str(cm.Program(Y=lazy).template.rewrites)
    true = m * (1000 // exact) if corner == 1 else m * exact
    assert_true_or_refused(lambda: lazy.compute(tile=tile), true, "i8")


def test_counting_absent_entries_invents_no_zero_in_a_full_column():
    a = np.eye(8, dtype="u1")
    a[:, 0] = np.arange(5, 13)
    S = cm.asarray(sp.csr_array(a))
    lazy = (S - S.min(axis=0)).sum(axis=0)
    assert "absent" in str(EagerProgram(Y=lazy).template.rewrites)
    assert compute_eagerly(lazy).tolist() == (a - a.min(axis=0)).sum(axis=0).tolist()


@pytest.mark.parametrize("scale", [1, 3, 30])
@pytest.mark.parametrize(
    "expression",
    [
        lambda S, D, v: D @ D @ v,
        lambda S, D, v: (S + 2) @ v,
        lambda S, D, v: (S + 5) @ cm.full(12, 30, "i1"),
        lambda S, D, v: (S - v) @ D,
        lambda S, D, v: (3 * D) @ v,
        lambda S, D, v: cm.diag(D @ D @ D),
        lambda S, D, v: (D @ D).sum(axis=0, dtype="i1"),
        lambda S, D, v: ((S - v) ** 2).sum(axis=0, dtype="i1"),
    ],
)
def test_no_rewrite_wraps(expression, scale):
    rng = np.random.default_rng(0)
    arrays = scale * np.eye(12), scale * rng.integers(-1, 2, (12, 12)), rng.integers(-1, 2, 12)
    S, D, v = (cm.asarray(array, "i1") for array in (sp.csr_array(arrays[0]), *arrays[1:]))
    try:
        found = compute_eagerly(expression(S, D, v), tile=5)
    except OverflowError:
        with pytest.raises(OverflowError):
            cm.run(EagerProgram(Y=expression(S, D, v), rewrite=False))
    else:
        true = cm.run(EagerProgram(Y=expression(*map(cm.asarray, arrays)), rewrite=False))["Y"]
        assert found.tolist() == true.tolist()


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_repeated_entries_of_a_scipy_array_do_not_wrap(shape):
    def counts(times):
        return sp.coo_array((np.ones(times, "u1"), [np.zeros(times, int)] * len(shape)), shape)

    assert cm.asarray(counts(255)).sum().compute() == 255
    with pytest.raises(OverflowError, match=r"test_integers.py:\d+: .*repeats an entry"):
        cm.asarray(counts(256))


@pytest.mark.parametrize(
    "table",
    [
        lambda big: pd.DataFrame({"id": [1, big], "x": [0.5, np.nan]}),
        lambda big: pd.DataFrame({"id": [1, big], "x": np.ones(2, "u8")}),
        lambda big: pd.DataFrame({"id": pd.array([None, big], "Int64")}),
    ],
)
def test_a_tables_whole_numbers_are_kept_or_refused(table):
    assert int(cm.asarray(table(2**53 + 2)).compute()[1, 0]) == 2**53 + 2
    with pytest.raises(ValueError, match=f"column 'id', {2**53 + 1} would change"):
        cm.asarray(table(2**53 + 1))
    assert cm.asarray(table(2**53 + 1).astype(float)).compute()[1, 0] == 2**53


GUARDED = {
    "quotient": lambda xp, a, b: xp.where(b != 0, a // b, 0),
    "second branch": lambda xp, a, b: xp.where(b == 0, 7, a % b * 2 + a),
    "unsigned": lambda xp, a, b: xp.where(a > b, a - b, b - a),
    "unsigned or zero": lambda xp, a, b: xp.where(a >= b, a - b, 0),
    "nested": lambda xp, a, b: xp.where(b != 0, xp.where(a // b > 1, a - b, a // b), a),
    "broadcast": lambda xp, a, b: xp.where(b[0] != 0, a.T // b[0], b.T),
    "used twice": lambda xp, a, b: xp.where(b, a // b, 0).sum(axis=0) + xp.where(b > 1, a // b, 1),
    "cast": lambda xp, a, b: xp.where(b != 0, (a / b).astype(int), -1),
    "overflow": lambda xp, a, b: xp.where(a < 3, a * 100, 0),
    "masked": lambda xp, a, b: a * xp.where(b != 0, (a + 9) // b, 0),
    "operand used later": lambda xp, a, b: xp.where(b, (a + 1) // b + (a + 1) * 2, 0),
}


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("name", GUARDED)
def test_a_fault_that_where_discards_does_not_stop_the_run(name, storage):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 6, (2, 12, 12)) * (rng.random((2, 12, 12)) < 0.2)).astype("u1")
    with np.errstate(all="ignore"):
        expected = GUARDED[name](np, a, b)
    lazy = GUARDED[name](cm, cm.asarray(storage(a)), cm.asarray(storage(b)))
    np.testing.assert_array_equal(dense(lazy.compute(tile=8)), expected, strict=True)


def test_a_loop_may_guard_a_quotient_that_does_not_change():
    a, b = cm.asarray([6, 6, 6]), cm.asarray([0, 2, 3])
    end = cm.iterate(lambda x: cm.where((b != 0) & (x < 3), x + a // b, x), [0, 0, 0], 2)
    assert end.state.compute().tolist() == [0, 3, 4]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda a, b: cm.where(a > 0, a // b, 0),
        lambda a, b: cm.where(a // b > 0, a, 0),
        lambda a, b: cm.where(b != 0, a // b, 0) + a // b,
        lambda a, b: cm.where(a > 0, cm.where(b < 2, a // b, 0), 0),
    ],
)
def test_a_fault_that_where_takes_stops_the_run(mistake):
    with pytest.raises(OverflowError, match=MESSAGE):
        mistake(cm.asarray([6, 6]), cm.asarray([0, 2])).compute()
