"""No rewrite turns NaN into a finite number, but where a sparse matrix's zero is a factor."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

import cumulon as cm
from cumulon.plans.operators.quotients import MaskedDivisor
from tests.support.eager import EagerProgram
from tests.support.helpers import assert_close
from tests.unit.language.programs import dense
from tests.unit.plans.test_rewrites import REWRITES

SPARSE = {"X": (8, 6), "M": (8, 6), "S": (6, 6), "F": (8, 6)}
DENSE = {"D": (8, 6), "B": (6, 6), "W": (8, 2), "H": (2, 6), "V": (6, 2), "u": 8, "v": 6, "s": 6}
DENSE |= {"c": ()}
EXPRESSIONS = REWRITES | {
    "sparse over a row": lambda m: (m.X / m.s) @ m.V,
    "sparse over a column": lambda m: (m.X / m.u[:, None]) @ m.v,
    "transposed quotient": lambda m: (m.X / m.u[:, None]).T @ m.W,
    "quotient on the right": lambda m: m.u @ (m.X / m.u[:, None] * 2),
    "sparse over a number": lambda m: (m.X / m.c) @ m.V,
    "sum of a quotient": lambda m: (m.X / m.s).sum(axis=1),
    "sum of two quotients": lambda m: ((m.X + m.M) / m.s * m.v).sum(),
    "quotient of a product": lambda m: (m.X @ m.B @ m.B / m.s) @ m.v,
    "dense over a row": lambda m: (m.D / m.s) @ m.V,
    "dense times a column": lambda m: (m.D * m.u[:, None]) @ m.v,
    "diagonal on the left": lambda m: cm.diag(m.u) @ m.D,
    "diagonal and sparse": lambda m: cm.diag(m.u) @ m.X,
    "multiple of eye": lambda m: (2 * cm.eye(8)) @ m.D,
    "eye times a row": lambda m: (cm.eye(6) * m.s - m.V @ m.H) @ m.v,
    "eye less a diagonal": lambda m: (cm.eye(6) - cm.diag(m.s)) @ m.V,
    "trace with a diagonal": lambda m: cm.trace(m.D @ cm.diag(m.s) @ m.D.T),
    "plain quotient": lambda m: m.M / (m.W @ m.H),
    "quotient of steps": lambda m: m.M.T / cm.sqrt(abs(m.W @ m.H).T * 2),
    "quotient of a logarithm": lambda m: m.M / cm.log(m.W @ m.H + 1),
    "quotient of what is needed whole": lambda m: m.M / (m.W @ m.H * 2) + m.W @ m.H,
    "empty inner axis": lambda m: m.W[:, :0] @ m.H[:0] @ m.v,
}
TRIALS = 3
# A sparse zero cancels NaN in a chain of products, whichever product is taken first.
SPARSE_ZERO_IS_A_FACTOR = {"chain by sparsity", "repeated factors", "quotient of a product"}


class Planted:
    """Matrices of small numbers. In some, an entry or a row is NaN, infinity or zero."""

    def __init__(self, rng):
        self.rng = rng

    def __getattr__(self, name):
        rng = self.rng
        array = np.array(1.0 + rng.integers(3, size=(SPARSE | DENSE)[name]))
        if name in SPARSE:
            array *= rng.random(array.shape) < 0.17
            array[0] += name == "F"
        if rng.random() < 0.5:
            place = tuple(rng.integers(n) for n in array.shape)
            array[place[: 1 + rng.integers(2)]] = rng.choice([np.nan, np.inf, -np.inf, 0, 0])
        setattr(self, name, cm.asarray(sp.csr_array(array) if name in SPARSE else array))
        return getattr(self, name)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_what_is_nan_as_written_is_never_finite_and_other_values_agree(name):
    rng = np.random.default_rng(0)
    outputs = {f"Y{n}": EXPRESSIONS[name](Planted(rng)) for n in range(TRIALS)}
    rewritten, written = (
        cm.run(EagerProgram(rewrite=on, **outputs), tile=6) for on in (True, False)
    )
    for key in outputs:
        found, expected = dense(rewritten[key]), dense(written[key])
        if name not in SPARSE_ZERO_IS_A_FACTOR:
            assert not np.isfinite(found[np.isnan(expected)]).any()
        both = np.isfinite(found) & np.isfinite(expected)
        assert_close(found[both], expected[both])


@pytest.mark.parametrize("tile", [None, 170])
def test_scaling_by_the_spread_of_an_empty_column_gives_nan(tile):
    a = sp.random_array((3000, 200), density=0.02, rng=0).toarray()
    a[:, 3] = 0
    S = cm.asarray(sp.csr_array(a))
    lazy = (S / S.std(axis=0)) @ cm.ones(200)
    assert "inside its operand" in str(cm.Program(Y=lazy).template.rewrites)
    assert np.isnan(lazy.compute(tile=tile)).all()


def test_a_large_diagonal_spreads_nan_down_a_column_at_the_cost_of_a_few_passes():
    x, d = np.ones((300, 40)), np.arange(300.0)
    x[7, 2], d[5] = np.nan, np.nan
    lazy = cm.diag(d) @ x
    assert cm.Program(Y=lazy).template.flops < 4 * x.size
    assert_close(lazy.compute(tile=128), np.diag(d) @ x)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("tile", [None, 400])
def test_a_large_masked_quotient_has_numpys_nan(tile, sign):
    rng = np.random.default_rng(0)
    m, w, h = sp.random_array((1000, 1000), density=0.01, rng=0), *rng.random((2, 1000, 3)) + 1
    w[3], w[4, 0], w[5], h[6], h[7, 1] = 0, np.nan, [1, sign, 0], [0, 0, 1], np.inf
    h[8] = 1
    lazy = cm.asarray(m) / (cm.asarray(w) @ cm.asarray(h).T)
    assert cm.Program(Y=lazy).template.flops < 1e5
    with np.errstate(all="ignore"):
        assert_close(lazy.compute(tile=tile).toarray(), m.toarray() / (w @ h.T))


def test_bounds_clear_positive_factors_without_their_product():
    w, h = np.random.default_rng(0).random((2, 50, 3))
    w[:, 0] = w[9] = 0
    assert MaskedDivisor(())._rows_to_check(w, h.T).tolist() == [9]
    assert not len(MaskedDivisor(((cm.ones(1) + 1e-9).node.op,))._rows_to_check(w, h.T))


def with_infinity():
    """Large enough for the default compiler to regroup. Row 3 of A, and u[3], are infinite."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(80, 80)) for name in "ABC"}
    arrays |= {name: rng.normal(size=80) for name in "uv"}
    arrays["A"][3, 5] = arrays["u"][3] = np.inf
    lazy = {name: cm.asarray(array) for name, array in arrays.items()}
    return SimpleNamespace(**arrays, xp=np), SimpleNamespace(**lazy, xp=cm)


REGROUPED = {
    "chain": lambda m: m.A @ m.B @ m.v,
    "chain from the left": lambda m: m.v @ (m.B @ m.A.T),
    "sum of a product": lambda m: (m.A @ m.B).sum(axis=1),
    "scaled rows": lambda m: (m.B * m.u[:, None]) @ m.v,
    "scaled sum": lambda m: (m.B * m.u).sum(axis=0),
    "zero divisor": lambda m: (m.B / (1 / m.u)[:, None]) @ m.v,
    "rotated trace": lambda m: m.xp.trace(m.A[:, 4:6] @ m.B[:2] @ m.C),
}
BOUNDING = [
    lambda xp, y: xp.tanh(2 * y + 1),
    lambda xp, y: 1 / y,
    lambda xp, y: xp.exp(-(y**2)),
    lambda xp, y: xp.minimum(abs(y), 1),
    lambda xp, y: abs(y).min(),
    lambda xp, y: y**-2,
]


@pytest.mark.parametrize(("at", "name"), list(enumerate(REGROUPED)))
def test_a_later_step_does_not_make_a_regrouped_nan_finite(at, name):
    bound = BOUNDING[at % len(BOUNDING)]
    with np.errstate(all="ignore"):
        expected, lazy = (bound(m.xp, REGROUPED[name](m)) for m in with_infinity())
    assert np.isnan(expected).any()
    assert cm.Program(Y=lazy).template.flops < cm.Program(Y=lazy, rewrite=False).template.flops
    assert_close(lazy.compute(tile=50), expected)


@pytest.mark.parametrize("test", [lambda y: y > 0, cm.isnan, cm.nansum, lambda y: y.argmax()])
def test_a_regrouped_infinity_is_not_told_from_nan(test):
    _, m = with_infinity()
    with pytest.raises(ValueError, match=r"test_rewrites_nan.py:\d+: .*rewrite=False"):
        test(cm.tanh(m.A @ m.B @ m.v)).compute()


def test_a_regrouped_nan_is_followed_through_a_loop_and_past_an_equal_product():
    _, m = with_infinity()
    looped = cm.iterate(lambda s: (m.A @ m.B @ m.v + 0 * s[1][0], cm.tanh(s[0])), (m.v, m.v), 2)
    assert np.isnan(looped.state[1].compute()[3])
    _, second = cm.compute(m.A @ (m.B @ m.v), cm.tanh(m.A @ m.B @ m.v))
    assert np.isnan(second[3])


@pytest.mark.parametrize(
    "expression",
    [
        lambda m: m.xp.tanh(m.A @ (m.B @ m.v)),
        lambda m: m.xp.exp(-(abs(m.B) * m.u).sum(axis=1)),
        lambda m: m.xp.tanh(m.C @ m.B @ m.v + m.u) > 0,
        lambda m: m.xp.isfinite(m.A @ m.B @ m.v) > 0,
        lambda m: abs(m.A) @ abs(m.B) @ abs(m.v) / 2,
    ],
)
def test_an_infinity_that_needs_no_doubt_is_kept(expression):
    with np.errstate(all="ignore"):
        expected, lazy = map(expression, with_infinity())
    assert_close(lazy.compute(), expected)


@pytest.mark.parametrize("factor", [np.nan, -np.inf, np.array([np.nan]), np.r_[np.inf, 1:80]])
def test_the_zeros_of_an_identity_beside_a_sparse_matrix_do_not_cancel_nan(factor):
    a, v = sp.random_array((80, 80), density=0.05, rng=0), np.ones((80, 40))
    lazy = cm.asarray(a) + 2 * (cm.eye(80) * factor)
    with np.errstate(all="ignore"):
        expected = a.toarray() + 2 * (np.eye(80) * factor)
        assert_close(lazy.compute(tile=50).toarray(), expected)
        assert_close(((lazy - 1) @ v).compute(), (expected - 1) @ v)


def test_a_scaled_identity_takes_its_nan_to_the_absent_entries_of_a_product():
    a, scale = sp.random_array((200, 200), density=0.1, rng=0), np.ones((200, 1))
    scale[3] = np.nan
    lazy = (cm.eye(200) * scale) @ cm.asarray(a)
    assert cm.Program(Y=lazy).template.rewrites
    assert_close(dense(lazy.compute()), (np.eye(200) * scale) @ a.toarray())
