"""`x -= y` changes x for every name and view, as in NumPy, which is the oracle."""

import copy
import operator

import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from tests.support.helpers import assert_close
from tests.support.marks import seeds
from tests.support.simulated import SimulatedCluster

A = np.arange(1.0, 21).reshape(5, 4)


def test_a_function_centres_its_callers_matrix():
    def centre(X):
        X -= X.mean(axis=0)

    X = cm.asarray(A)
    earlier, program, copies = X * 1, cm.Program(X=X), [X.copy(), copy.copy(X), X.astype(float)]
    centre(cm.asarray(X, float))
    assert_close(X.compute(), A - A.mean(axis=0))
    for kept in (cm.run(program)["X"], *cm.compute(earlier, *copies)):
        assert_close(kept, A)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul"]
)
def test_every_augmented_operator_changes_the_matrix_itself(name):
    update = getattr(operator, f"i{name}")
    array = np.array([[5, 6], [7, 8]], float if name == "truediv" else int)
    lazy = cm.asarray(array)
    assert update(lazy, [[1, 2], [3, 2]]) is lazy
    assert_close(lazy.compute(), update(array, [[1, 2], [3, 2]]))


def random_view(rng, shape):
    def part(n):
        ends = [None if rng.random() < 0.4 else int(rng.integers(-n, n + 1)) for _ in range(2)]
        return slice(*ends, [1, 1, 2, -1, -2][rng.integers(5)])

    key = tuple(part(n) for n in shape)
    views = [lambda x: x.T, lambda x: x[key], lambda x: x[key]]
    if len(shape) == 1:
        views += [lambda x: x[:, None], lambda x: x.reshape(1, len(x)), lambda x: x.ravel()]
    elif all(shape):
        views += [lambda x: x[-1], lambda x: x[:, 0], lambda x: x[[0]], lambda x: x[:, :1].ravel()]
    return views[rng.integers(len(views))]


@pytest.mark.parametrize("seed", seeds(40, quick=12))
def test_random_writes_through_random_views(seed):
    rng = np.random.default_rng(seed)
    pairs = [(cm.asarray(A if seed % 4 else scipy.sparse.csr_array(A)), A.copy())]
    for turn in range(12):
        lazy, array = pairs[rng.integers(len(pairs))]
        if turn % 3 < 2:
            view = random_view(rng, array.shape)
            pairs.append((view(lazy), view(array)))
        else:
            factors = rng.integers(2, 9, array.shape)
            lazy *= factors
            array *= factors
    computed = cm.compute(*(lazy for lazy, _ in pairs), tile=3)
    for found, (_, array) in zip(computed, pairs, strict=True):
        assert_close(found.toarray() if scipy.sparse.issparse(found) else found, array)


def test_an_update_of_a_slice_is_written_once():
    X, expected = cm.asarray(A), A.copy()
    for x in (X, expected):
        x[1:] -= x[:-1]
        x[:, 0] *= 3
        x[[0, 1]] += 1
        x[0, 0] += 1
    X.T += 1
    with pytest.raises(TypeError, match=r"test_in_place.py.*cannot be replaced"):
        X.T = 1
    assert_close(X.compute(), expected + 1)


def test_a_write_leaves_the_expression_of_a_part_that_it_misses():
    data = cm.asarray(A)
    X, y = data[:, :-1], data[:, -1]
    before = y.node
    X -= 1
    assert y.node == before


def test_a_sum_is_a_scalar_and_a_source_is_an_array():
    total = same_total = cm.asarray(A).sum()
    array = same_array = cm.zeros(())
    total += 1
    array += 1
    assert cm.compute(total, same_total, same_array) == (211, 210, 1)


def test_a_persisted_matrix_changes_without_touching_what_is_stored():
    cluster = SimulatedCluster(1, 0)
    kept = same = cm.asarray(A).persist(cluster)
    earlier = kept + 0
    kept *= 2
    assert_close(cm.concat([same, earlier]).compute(cluster), np.vstack([2 * A, A]))


def test_a_step_may_change_its_state_but_no_matrix_from_outside():
    start, outer = cm.full(3, 8.0), cm.zeros(3)

    def halve(x):
        x /= 2
        return x

    def accumulate(x):
        outer[1:] += x[1:]
        return x

    end = cm.iterate(halve, start, 20, until=lambda old, new: (old - new).max() <= 1)
    assert (end.n_iter.compute(), end.state.compute()[0], start.compute()[0]) == (3, 1, 8)
    with pytest.raises(ValueError, match=r"test_in_place.py.*part of the state"):
        cm.iterate(accumulate, start, 3)
    assert not outer.compute().any()


def test_a_total_may_change_its_kind_and_shape_as_a_numpy_scalar_does():
    def share(x):
        count = (x > 5).sum()
        count /= x.size
        count *= x[0]
        return count

    assert_close(share(cm.asarray(A)).compute(), share(A))
