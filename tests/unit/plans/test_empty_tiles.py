"""A tile whose sparse operand is empty may still hold NaN, and must then be computed."""

import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from cumulon.plans.ir.thresholds import Thresholds

RNG = np.random.default_rng(0)
S = scipy.sparse.block_diag([RNG.random((4, 4)) + 1] * 3, "csr")
W, H, D = RNG.random((12, 2)), RNG.random((2, 12)), RNG.random((12, 12))
W[1], D[0, 9], D[10, 2], D[5, 0] = 0, 0, np.nan, np.inf
CASES = {
    "quotient": lambda xp, s: s / D,
    "by a row": lambda xp, s: s / D[0],
    "of a product": lambda xp, s: (s @ s) / D,
    "then a product": lambda xp, s: (s / D[0]) * 2 + s,
    "masked quotient": lambda xp, s: s / (xp.asarray(W) @ H),
    "diagonal": lambda xp, s: xp.eye(12) * D + s,
    "mask of a diagonal": lambda xp, s: xp.diag(xp.asarray(H[0])) * (s + D),
}


@pytest.mark.parametrize("name", CASES)
def test_nan_appears_where_numpy_has_it(name):
    program = cm.Program(Y=CASES[name](cm, cm.asarray(S)))
    program._thresholds = Thresholds(min_saved_flops=0, min_masked_quotient_elements=0)
    found = cm.run(program, tile=4)["Y"]
    with np.errstate(all="ignore"):
        expected = CASES[name](np, S.toarray())
    assert np.isnan(expected).any()
    np.testing.assert_allclose(found.toarray() if scipy.sparse.issparse(found) else found, expected)
