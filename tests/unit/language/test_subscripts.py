"""Reads and writes by index arrays and masks, against NumPy."""

import random
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, issparse

import cumulon as cm
from cumulon.language.needed_values import planning
from cumulon.plans.operators import selections
from tests.support.helpers import assert_close, hand_plan, same_bits
from tests.support.marks import seeds
from tests.support.simulator import Fault, Simulator

A = np.arange(1.0, 21).reshape(5, 4)


def assert_all_equal(pairs, tile=3):
    computed = cm.compute(*(lazy for lazy, _ in pairs), 0, tile=tile)
    for found, (_, array) in zip(computed, pairs, strict=False):
        assert_close(found.toarray() if issparse(found) else found, array)


def random_key(rng, shape):
    """For NumPy, and the same with some lazy arrays."""
    count = int(rng.integers(0, 7))

    def item(n):
        shapes = [(), (count,), (count,), (count, 1), (2, count), (shape[0],), (shape[0], 2)]
        choices = [
            lambda: slice(None),
            lambda: slice(int(rng.integers(n)), None, int(rng.choice([1, 2, -1]))),
            lambda: int(rng.integers(-n, n)),
            lambda: rng.random(n) < 0.5,
            lambda: np.arange(n),
            lambda: np.arange(n)[:, None],
        ]
        choices += [lambda: rng.integers(-n, n, shapes[rng.integers(len(shapes))])] * 5
        return choices[rng.integers(len(choices))]()

    key = [item(n) for n in shape[: rng.integers(1, 4)]]
    if rng.random() < 0.1:
        key = [rng.random(shape) < 0.4]
    if rng.random() < 0.2:
        key.insert(rng.integers(len(key) + 1), None)
    is_lazy = [isinstance(each, np.ndarray) and rng.random() < 0.6 for each in key]
    return tuple(key), tuple(
        cm.asarray(k) if lazy else k for k, lazy in zip(key, is_lazy, strict=True)
    )


def random_cases(seed, count):
    rng = np.random.default_rng(seed)
    while count:
        shape = [(5, 4), (4, 4), (7,), (1, 5), (5, 1)][rng.integers(5)]
        array = rng.integers(-2, 3, shape).astype(rng.choice(["f8", "i8"]))
        key, lazy_key = random_key(rng, shape)
        X = cm.asarray(csr_array(array) if array.ndim == 2 and rng.random() < 0.3 else array)
        try:
            selected = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                len(X[lazy_key])
            continue
        if selected.ndim <= 2:
            count -= 1
            value = rng.integers(1, 9, [rng.choice([1, n, n]) for n in selected.shape])
            value = [value, value[0] if value.ndim == 2 and len(value) else 3, 0][rng.integers(3)]
            yield X, array, lazy_key, key, cm.asarray(value) if rng.random() < 0.5 else value, value


@pytest.mark.parametrize("seed", seeds(20, quick=1))
def test_random_keys_read_what_numpy_reads(seed):
    cases = random_cases(seed, 30)
    assert_all_equal([(X[lazy_key], array[key]) for X, array, lazy_key, key, _, _ in cases])


@pytest.mark.parametrize("seed", seeds(20, quick=1))
@pytest.mark.parametrize("how", ["assign", "update", "at"])
def test_random_keys_write_what_numpy_writes(how, seed):
    pairs = []
    for X, array, lazy_key, key, lazy_value, value in random_cases([seed, len(how)], 20):
        for x, at, v in ((X, lazy_key, lazy_value), (array, key, value)):
            if how == "assign":
                x[at] = v
            elif how == "update":
                x[at] -= v
            else:
                # NumPy reads past the end of a vector that it must broadcast here.
                np.add.at(x, at, v if x is X else np.broadcast_to(v, array[key].shape).copy())
        pairs.append((X, array))
    assert_all_equal(pairs)


@pytest.mark.parametrize("wrap", [np.array, csr_array])
def test_a_task_with_many_tiles_joins_them_into_blocks(wrap, long_jobs):
    rng = np.random.default_rng(0)
    array, index = rng.poisson(0.1, (59, 3)), rng.integers(59, size=59)
    results = []
    for X, i in ((cm.asarray(wrap(array)), cm.asarray(index)), (array.copy(), index)):
        found = X[i], X[i, i % 3]
        np.add.at(X, i, X.copy())
        X[i[:9], 0] = i[:9]
        results.append(dict(zip("abc", (*found, X), strict=True)))
    program = cm.Program(**results[0])
    plan = hand_plan(program, 2, lambda job: (1, 1, 1))
    result = cm.run(program, Simulator(1, 2, faults={5: [Fault("kill", "t0")]}), plan=plan)
    for name, expected in results[1].items():
        assert_close(result[name].toarray() if issparse(result[name]) else result[name], expected)


def test_writes_reach_aliases_and_views_and_no_copy():
    pairs = []
    for X in (cm.asarray(A), A.copy()):
        flat, wide, row = X.ravel(), X[1:].reshape(2, 8), X[X[:, 0].argmin()]
        copies = [X.T.ravel(), X[:, :2].reshape(2, 5), X.flatten(), X[X > 9], X[X[:, 1] > 9]]
        flat[::5] = -1
        wide[1, [0, 7]] *= 2
        row[1:] = 50
        X[-1], X[:, 2] = X[0], X[:, 2] + 0.5
        for copy in copies:
            copy[...] += 100
        pairs.append([X, flat, wide, row, *copies])
    assert_all_equal(list(zip(*pairs, strict=True)))


def test_assignment_casts_as_numpy_does_and_a_mistake_changes_nothing():
    X = cm.zeros(3, np.int8)
    X[0], X[[1]], X[X == 0] = 2.9, [-2.9], True
    for key, value, error in [
        (0, 300, OverflowError),
        (0, np.nan, OverflowError),
        (slice(None), [1, 2], ValueError),
        ([0, 1], [1, 2, 3], ValueError),
        (X > 0, [1, 2, 3], ValueError),
        ([0, 3], 1, IndexError),
        (cm.ones(2, bool), 1, IndexError),
        (cm.ones(2), 1, IndexError),
    ]:
        with pytest.raises(error, match=r"test_subscripts\.py"):
            X[key] = value
    assert_close(X.compute(), np.array([2, -2, 1], np.int8))


@pytest.mark.parametrize("index", [5, -6])
def test_a_lazy_index_out_of_range_fails_the_run_at_its_line(index):
    X, lazy, line = cm.asarray(A), cm.asarray([0, index]), sys._getframe().f_lineno + 1
    taken = X[lazy]
    X[lazy, 0] = 1
    for at, result in enumerate([taken, X], line):
        with pytest.raises(IndexError, match=f"test_subscripts.py:{at}: index {index} is out of"):
            result.compute()


def test_a_mask_is_computed_only_for_a_length_and_names_its_line_when_planning():
    X, line = cm.placeholder((5, 4)), sys._getframe().f_lineno + 1
    positive = X[X > 0]
    X[X > 0] = np.log(positive) + 1
    with pytest.raises(TypeError, match=f"test_subscripts.py:{line}: .*cm.where"):
        positive.sum()
    Y = cm.asarray(A)
    with planning(), pytest.raises(TypeError, match="when planning"):
        cm.Program(Y=Y[Y[:, 0] > 2])
    assert len(cm.Program(X=X).template.jobs) == 1


def test_a_masked_division_ignores_the_zeros_that_it_leaves_out():
    a, b = cm.asarray([6, 7, 8]), cm.asarray([2, 0, 4])
    quotients = a[b != 0] // b[b != 0]
    a[b != 0] //= b[b != 0]
    exponents = b - 1
    b[exponents > 0] = 2 ** exponents[exponents > 0]
    assert_all_equal([(a, [3, 7, 2]), (quotients, [3, 2]), (b, [2, 0, 8])])


def test_values_masks_and_indices_are_matched_by_their_ids():
    X = cm.asarray(pd.DataFrame(A[:3], index=list("abc")))
    other = cm.asarray(pd.Series({"c": 0, "a": 1, "b": 2}))
    picked, kept, by_row = X[np.arange(3), other], X[other > 0], X[other]
    X[:, 0] = other
    X[other == 0] = 9
    assert [each.row_labels.tolist() for each in (picked, kept, by_row)] == [
        ["a", "b", "c"],
        ["a", "b"],
        ["c", "a", "b"],
    ]
    assert_all_equal([(picked, [2.0, 7, 9]), (X[:, 0], [1.0, 2, 9])])


def test_a_sparse_matrix_stays_sparse_and_a_dense_one_dense():
    n = 10**6
    S, index = cm.placeholder((n, n), density=1e-5), cm.placeholder(100, dtype=int)
    taken = [S[index], S[index[:, None], index], S.reshape(n // 2, -1)]
    S[index, index], S[index], S[:10], S[S < 0] = 1, S[:100], 0, 0
    S[cm.placeholder(n // 2, dtype=int)] = 0
    S[S > 1] += 1
    np.add.at(S, (index, index), 1)
    np.fill_diagonal(S, 1)
    assert all(each.node.density < 1e-3 for each in (S, *taken))
    assert cm.Program(S=S).template.flops < 1e10
    X = cm.asarray(A)
    X[...] = csr_array(A)
    assert isinstance(X.compute(), np.ndarray)


def test_a_few_elements_of_a_large_matrix_are_scattered_as_entries():
    X, array = cm.ones((1100, 1000)), np.ones((1100, 1000))
    for x in (X, array):
        x[[3, 1050, 3], [7, 999, 7]] = [5, 0, 6]
        np.add.at(x, ([4, 4], [0, 0]), 2)
    assert_all_equal([(X, array)], tile=600)


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize(
    "shuffle", [np.random.RandomState(0).shuffle, np.random.default_rng(0).shuffle, random.shuffle]
)
def test_a_shuffle_is_refused_before_it_copies_a_row(shuffle):
    X = cm.asarray(A)
    with pytest.raises(TypeError, match=r"X\[rng.permutation\(len\(X\)\)\]"):
        shuffle(X)
    assert_close(X.compute(), A)


def test_a_loop_of_writes_stores_its_matrix_only_now_and_then():
    X, array = cm.zeros((200, 3)), np.zeros((200, 3))
    for x in (X, array):
        for i in range(1, 200):
            x[i] = x[i - 1] / 2 + i
    jobs = cm.Program(X=X).template.jobs
    assert sum(job.shape == (200, 3) for job in jobs) < 20
    assert max(len(job.reads) for job in jobs) < 20
    assert_close(X.compute(), array)


def test_the_diagonal_and_one_element_of_each_row_need_no_stored_product():
    E, y = cm.placeholder((200_000, 64)), cm.placeholder(200_000, dtype=int)
    K, D = E @ E.T, E @ (2 * E).T
    K[np.diag_indices_from(K)] += 1
    np.fill_diagonal(D, 0)
    for result in (K.max(axis=1), D[np.arange(len(D)), y]):
        template = cm.Program(Y=result).template
        assert max(matrix.nbytes for matrix in template.matrices) <= E.node.nbytes
        assert template.flops < 1.1 * 2 * 64 * 200_000**2


def test_only_what_is_picked_of_a_product_is_stored_and_few_rows_alone_are_computed():
    rng = np.random.default_rng(0)
    a, b, index = rng.normal(size=(40, 3)), rng.normal(size=(3, 30)), rng.integers(-30, 30, 40)
    P, lazy, array = np.exp(cm.asarray(a) @ b), cm.asarray(index), np.exp(a @ b)
    for key in (lambda i: i[:2], lambda i: (..., i[:2]), lambda i: (np.arange(40), i)):
        program = cm.Program(Y=P[key(lazy)])
        assert max(matrix.nbytes for matrix in program.template.matrices) < array.nbytes / 2
        assert_close(cm.run(program, tile=7)["Y"], array[key(index)])
    assert cm.Program(Y=P[lazy[:2]]).template.flops < cm.Program(Y=P).template.flops / 5


def test_a_step_writes_by_its_counter_and_through_the_views_that_it_gives():
    def step(X, i):
        X[i][0] = i
        X[i, 1] -= 1
        band = X[i : i + 2]
        band *= 2
        X[i : i + 2, i : i + 2] += 1
        return X

    expected = A.copy()
    for i in range(3):
        step(expected, i)
    assert_close(cm.iterate(step, A, 3, counter=True).state.compute(tile=3), expected)


def test_three_dimensions_get_the_way_to_write_them():
    X = cm.asarray(A)
    for mistake in (
        lambda: X[:, None, :],
        lambda: X[cm.eye(2, dtype=int)],
        lambda: X.reshape(5, 2, 2),
    ):
        with pytest.raises(cm.CumulonError, match=r"X @ C.T.*cm.map_blocks"):
            mistake()


@pytest.mark.parametrize("split", [(1, 1, 3), (3, 2, 1)])
def test_any_split_and_a_hit_leave_the_bits_of_a_copy_or_a_scan(split, long_jobs):
    rng = np.random.default_rng(0)
    array, index = rng.normal(size=(3500, 3)), rng.integers(3500, size=1200)
    array[index[0]] = -0.0
    X, lazy = cm.asarray(array), cm.asarray(index)
    program = cm.Program(
        rows=X[lazy],
        pairs=X[lazy, lazy % 3],
        sums=X.cumsum(axis=0),
        counts=np.bincount(lazy),
        flat=X.ravel(),
    )
    plan = hand_plan(program, 700, lambda job: split)
    result = cm.run(program, Simulator(1, 2, faults={9: [Fault("kill", "t0")]}), plan=plan)
    assert result.stats["hits"] == 1
    expected = array[index], array[index, index % 3], X.cumsum(axis=0).compute()
    for name, wanted in zip(
        program.outputs, (*expected, np.bincount(index), array.ravel()), strict=True
    ):
        assert same_bits(result[name], wanted), name


@pytest.mark.parametrize("wrap", [np.array, csr_array])
def test_a_numpy_permutation_takes_from_each_tile_once_for_a_block(wrap, monkeypatch, long_jobs):
    rng, calls, rows_of = np.random.default_rng(0), [], selections.rows_of
    monkeypatch.setattr(selections, "rows_of", lambda *pair: calls.append(1) or rows_of(*pair))
    X, order = rng.integers(2, size=(6400, 3)), rng.permutation(6400)
    program = cm.Program(Y=cm.asarray(wrap(X))[order])
    found = cm.run(program, Simulator(1, 0), tile=64)["Y"]
    np.testing.assert_array_equal(found.toarray() if issparse(found) else found, X[order])
    # About 4,700 pairs of tiles share a row.
    assert 100 <= len(calls) <= 2500
