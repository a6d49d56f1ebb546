import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cumulon as cm
from cumulon.algorithms import als
from tests.support.marks import slow
from tests.unit.algorithms.support import DENSE, SPARSE, computed, dense, noise, program_of

TRUTH = np.clip(np.round(3 + noise(30, 2) @ noise(2, 20, seed=1)), 1, 5)
R = TRUTH * (noise(30, 20, seed=2) > 0)
R[4], R[:, 7] = 0, 0
FEEDBACK = np.where(R == 1, -1, R)


def problem(R, implicit, alpha=2, regularization=0.1):
    """Each pair's weight and target, and the penalty of each user and item."""
    if implicit:
        return 1 + alpha * abs(R), R > 0, *(np.full(n, regularization) for n in R.shape)
    return R != 0, R, *(regularization * (R != 0).sum(axis) for axis in (1, 0))


def row_by_row(weights, targets, penalties, other):
    systems = (
        other.T * w @ other + p * np.eye(other.shape[1])
        for w, p in zip(weights, penalties, strict=True)
    )
    rights = weights * targets @ other
    return np.array([np.linalg.lstsq(*pair)[0] for pair in zip(systems, rights, strict=True)])


def plain_als(weights, targets, on_users, on_items, rank):
    items = abs(noise(weights.shape[1], rank))
    for _ in range(60):
        users = row_by_row(weights, targets, on_users, items)
        items = row_by_row(weights.T, targets.T, on_items, users)
    return users, items


def loss(weights, targets, on_users, on_items, users, items):
    errors = (weights * (targets - users @ items.T) ** 2).sum()
    return errors + (on_users @ users**2).sum() + (on_items @ items**2).sum()


@pytest.mark.parametrize(
    ("implicit", "store"), [(False, SPARSE), (True, SPARSE), slow(False, DENSE), slow(True, DENSE)]
)
def test_it_reaches_the_loss_of_a_solver_that_goes_row_by_row(implicit, store):
    data = FEEDBACK if implicit else R
    terms = problem(data, implicit)
    users, items, _, converged = computed(als(store(data), 2, implicit, alpha=2, random_state=0))
    assert converged
    assert loss(*terms, users, items) < 1.002 * loss(*terms, *plain_als(*terms, 2))
    np.testing.assert_allclose(users, row_by_row(*terms[:3], items), atol=1e-6)
    assert not users[4].any()
    assert not items[7].any()


@pytest.fixture(scope="module")
def fit():
    table = pd.DataFrame(R, [f"u{n}" for n in range(30)], [f"i{n}" for n in range(20)])
    return cm.compute(als(table, 2, tol=0, max_iter=2, random_state=0))


def test_recommendations_leave_out_what_a_user_has(fit):
    found = fit.recommend(12)
    (scores, indices), ids = cm.compute(found, found.ids, tile=16)
    expected = np.where(R, -np.inf, fit.user_factors @ fit.item_factors.T)
    order = np.argsort(-expected, kind="stable")[:, :12]
    np.testing.assert_allclose(scores, best := np.take_along_axis(expected, order, 1))
    assert indices.tolist() == np.where(best > -np.inf, order, -1).tolist()
    assert (indices == -1).any()
    assert found.indices.row_labels[3] == "u3"
    assert ids.tolist() == [[f"i{n}" if n >= 0 else None for n in row] for row in indices]


def test_new_users_are_matched_by_the_items_ids(fit):
    new = pd.DataFrame(R[:3], list("abc"), [f"i{n}" for n in range(20)]).iloc[:, ::-1]
    factors, best = fit.transform(new), fit.recommend(2, new).indices
    assert factors.row_labels.tolist() == best.row_labels.tolist() == list("abc")
    factors, best, known = cm.compute(factors, best, fit.recommend(2).indices)
    np.testing.assert_allclose(factors, fit.user_factors[:3], atol=1e-6)
    assert best.tolist() == known[:3].tolist()


def test_scores_of_pairs_and_of_all_items(fit):
    scores, pairs = fit.user_factors @ fit.item_factors.T, sparse.eye_array(30, 20)
    some, whole = cm.compute(fit.predict(pairs), fit.inverse_transform(fit.user_factors))
    assert sparse.issparse(some)
    np.testing.assert_allclose(dense(some), dense(pairs) * scores)
    np.testing.assert_allclose(whole, scores)


def test_with_a_mask_a_rating_can_be_zero():
    table = np.where(R, R - 3, np.nan)
    lazy = als(table, 2, mask=R, tol=0, max_iter=1, random_state=0)
    users, items, best = cm.compute(*lazy[:2], lazy.recommend(1).indices)
    weights, _, on_users, _ = problem(R, False)
    np.testing.assert_allclose(users, row_by_row(weights, R - 3, on_users, items), atol=1e-6)
    assert not np.take_along_axis(R, best, 1).any()


@pytest.mark.parametrize(
    ("data", "options"),
    [(0 * R, {}), slow(0 * R, {"implicit": True}), slow(R, {"regularization": 1e3})],
)
def test_factors_that_explain_nothing_are_zero(data, options):
    result = computed(als(sparse.csr_array(data), 3, random_state=0, **options))
    assert result.converged
    assert abs(result.user_factors @ result.item_factors.T).max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_units_change_nothing_if_the_penalty_has_them_too(scale):
    fits = (als(R * s, 2, regularization=0.1 * s, random_state=0) for s in (1, scale))
    plain, scaled = cm.compute(*(each.user_factors @ each.item_factors.T for each in fits))
    np.testing.assert_allclose(scaled / scale, plain, atol=1e-6)


@pytest.mark.parametrize("implicit", [slow(False), True])
def test_a_billion_ratings_cost_their_entries_and_no_score_is_stored(implicit):
    rank, entries = 32, 10**9
    fit = als(cm.placeholder((10**7, 10**6), density=1e-4), rank, implicit, expected_iter=10)
    assert program_of(fit).template.flops < 600 * entries * rank
    stored = cm.Program(best=fit.recommend(10).indices).template.matrices
    assert max(matrix.nbytes for matrix in stored) < 20 * entries


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: als(R, 0), "n_components must be at least 1"),
        (lambda: als(R, 2, regularization=0), "regularization must be above 0"),
        (lambda: als(R, 2, True, mask=R), "takes no mask"),
        (lambda: als(R, 2).recommend(21), "k must be at most 20"),
        (lambda: als(R, 2).transform(R.T), "20 columns"),
        (lambda: als(R + np.inf, 2, True).item_factors.compute(), "R holds NaN or infinity"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=f"test_als.py:.*{message}"):
        call()
