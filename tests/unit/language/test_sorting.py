"""Sorts, top-k and quantiles against NumPy's stable sort, and what they compile to."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import cumulon as cm
from cumulon.api.explain import explain_as_dict
from cumulon.plans.ir.thresholds import DEFAULT_THRESHOLDS
from cumulon.plans.operators.ordering.ranks import DigitCounts
from cumulon.plans.operators.ordering.sorts import SortBands
from cumulon.plans.operators.ordering.top import TopK
from cumulon.plans.resources import ClusterSize
from cumulon.tiles.kernels.ordering import leaders
from cumulon.tiles.kernels.ordering.leaders import Leaders, Ranks
from tests.support.helpers import hand_plan, products_of, same_bits
from tests.support.simulator import Fault, Simulator

DTYPES = ["f8", "f4", "f2", "i8", "u8", "i1", "?"]


class InShortBands(cm.Program):
    _thresholds = DEFAULT_THRESHOLDS._replace(sorted_band_elements=8)


def awkward(dtype, *shape, seed=0):
    """With ties, zeros, and the dtype's extremes."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind == "f":
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, -0.0], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        special = np.array([low, low + 1, high - 1, high], dtype)
    values = rng.integers(-9 * (dtype.kind != "u"), 10, shape).astype(dtype)
    values[rng.random(shape) < 0.3] = 0
    return np.where(rng.random(shape) < 0.2, rng.choice(special, shape), values)


def stable_order(values, descending=False):
    keys = (-values if values.dtype.kind == "f" else ~values) if descending else values
    return keys.argsort(kind="stable")


def gathers_of(program, kind):
    return [job.bare for job in program.template.jobs if isinstance(job.bare, kind)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("from_end", [False, True])
@pytest.mark.parametrize("descending", [False, True])
def test_leaders_are_an_end_of_the_stable_sort(dtype, from_end, descending, monkeypatch):
    monkeypatch.setattr(leaders, "FIRST_WIDTH", 4)
    monkeypatch.setattr(leaders, "BLOCK_ELEMENTS", 400)
    lines = awkward(dtype, 6, 300)
    lines[1], lines[2], lines[3] = np.sort(lines[1]), np.sort(lines[2])[::-1], np.sort(lines[3])[-1]
    lines[4, 3:] = 0
    forms = [np.array, np.asfortranarray, *([] if dtype == "f2" else [csr_array])]
    for form, length, rows in zip(forms, (1, 7, 3), (np.s_[:], np.s_[:3], np.s_[:]), strict=False):
        found, order = Leaders(Ranks(length, descending, from_end)), stable_order(lines, descending)
        for start, stop in (0, 2), (2, 130), (130, 300):
            found.add(form(lines[rows, start:stop]), start)
        values, positions = found.settle()
        np.testing.assert_equal(
            positions, order[rows, -length:] if from_end else order[rows, :length]
        )
        np.testing.assert_equal(values, np.take_along_axis(lines[rows], positions, 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_topk_is_best_first_with_the_lower_index_of_equals_and_nan_last(dtype):
    X = awkward(dtype, 5, 30)
    found = cm.compute(
        *cm.topk(X, 4), *cm.topk(X.T, 30, 0), *cm.topk(X[0], 29, largest=False), tile=7
    )
    order = stable_order(X, descending=True)
    best = np.take_along_axis(X, order, 1)
    expected = (
        best[:, :4],
        order[:, :4],
        best.T,
        order.T,
        np.sort(X[0])[:29],
        stable_order(X[0])[:29],
    )
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("dtype", "shape"), [("f4", (77,)), ("f2", (2, 41)), ("i1", (3, 35))])
def test_values_alone_pass_the_stages_with_a_short_last_band(dtype, shape, descending, monkeypatch):
    monkeypatch.setattr("cumulon.tiles.kernels.ordering.sorting.EXCHANGED_ELEMENTS", 3)
    X = awkward(dtype, *shape)
    program = InShortBands(values=cm.topk(X, shape[-1])[0] if descending else cm.sort(X))
    assert {op.sorts for op in gathers_of(program, SortBands)} == {False, True}
    expected = np.take_along_axis(X, stable_order(X, descending), -1)
    np.testing.assert_array_equal(cm.run(program, tile=13)["values"], expected, strict=True)


@pytest.mark.parametrize(("dtype", "shape"), [("f8", (53,)), ("u8", (3, 11)), ("?", (17,))])
def test_a_long_axis_is_merged_in_stages_through_a_hit(dtype, shape, long_jobs):
    X = awkward(dtype, *shape)
    program = InShortBands(values=cm.sort(X), order=cm.argsort(X))
    assert len(gathers_of(program, SortBands)) > 2
    result = cm.run(program, Simulator(1, 2, seed=0, faults={9: [Fault("kill", "t0")]}), tile=13)
    assert result.stats["hits"] == 1
    np.testing.assert_array_equal(result["values"], np.sort(X), strict=True)
    np.testing.assert_array_equal(result["order"], stable_order(X), strict=True)


@pytest.mark.parametrize(
    ("dtype", "wrap"), [*((each, np.array) for each in DTYPES), ("f4", csr_array)]
)
def test_a_few_ranks_of_a_long_axis_are_found_without_sorting(dtype, wrap):
    X, ranks = awkward(dtype, 400, 20), [0, 30, 130, 200, 201, 370, 399]
    X[:, :10] = np.where(np.arange(400)[:, None] < 380, X.dtype.type(0), X[:, :10])
    program = InShortBands(values=cm.sort(wrap(X), axis=0)[ranks])
    assert gathers_of(program, DigitCounts) and not gathers_of(program, SortBands)
    found = cm.run(program)["values"]
    np.testing.assert_array_equal(found, np.sort(X, axis=0)[ranks], strict=True)


def test_quantiles_of_a_long_axis_with_gaps_take_one_search():
    X = np.random.default_rng(0).normal(size=(60, 3)).astype("f4")
    X[::7, 0] = X[:, 1] = np.nan
    program = InShortBands(q=cm.nanquantile(X, [0.1, 0.5], axis=0), m=cm.median(X + 1, axis=0))
    assert len(gathers_of(program, DigitCounts)) == 2 * 2 and not gathers_of(program, SortBands)
    result = cm.run(program)
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        np.testing.assert_allclose(result["q"], np.nanquantile(X, [0.1, 0.5], axis=0), 1e-6)
    np.testing.assert_array_equal(result["m"], np.median(X + 1, axis=0), strict=True)


def test_partial_results_give_the_same_top_through_a_hit(long_jobs):
    X = awkward("f8", 2, 40)
    values, indices = cm.topk(X, 7)
    program = cm.Program(values=values, indices=indices, last=cm.argsort(X)[:, -6:])
    plan = hand_plan(program, 4, lambda job: (1, 1, 7))
    assert [split.inner for split in plan.splits].count(7) == 2
    cluster = Simulator(1, 2, seed=1, faults={6: [Fault("kill", "t0")]})
    result, order = cm.run(program, cluster, plan=plan), stable_order(X, descending=True)[:, :7]
    assert result.stats["hits"] == 1
    assert same_bits(result["values"], np.take_along_axis(X, order, 1))
    assert same_bits(result["indices"], order)
    assert same_bits(result["last"], stable_order(X)[:, -6:])


@pytest.mark.parametrize(
    "use",
    [
        lambda D: [np.argsort(D, axis=1)[:, :10], np.sort(D, axis=1)[:, 1:11]],
        lambda D: [np.argsort(D)[:, -10:], np.sort(D)[:, ::-1][:, :10]],
        lambda D: [np.argsort(-D, axis=0)[:10], np.sort(-D, axis=0)[:5]],
        lambda D: cm.topk(D, 5, axis=0),
        lambda D: [best := np.argsort(-D)[:, :10], np.take_along_axis(D, best, 1)],
        lambda D: [D[0][np.argsort(D[0])[::-1][:10]]],
        lambda D: [np.argpartition(np.exp(D), 10)[:, :10]],
        lambda D: [np.argsort(D)[1000:][:, :10]],
    ],
)
def test_a_slice_of_a_sort_costs_one_product_and_stores_nothing_of_its_size(use):
    Q, X = cm.placeholder((10**5, 64)), cm.placeholder((10**6, 64))
    program = cm.Program(**{f"Y{n}": y for n, y in enumerate(use(Q @ X.T))})
    template = program.template
    assert len(gathers_of(program, TopK)) == sum(len(products_of(j)) for j in template.jobs) == 1
    assert max(matrix.nbytes for matrix in template.matrices) == X.node.nbytes


def test_few_queries_against_many_rows_use_all_nodes():
    scores = cm.placeholder((4, 256)) @ cm.placeholder((10**7, 256)).T
    plan = explain_as_dict(
        cm.Program(best=cm.topk(scores, 10)[1]), "c1.medium", ClusterSize(1, 15), None, None
    )
    assert plan["jobs"][0]["split"]["inner"] >= 16


def test_a_loop_can_sort_its_state():
    def step(x):
        return np.sort(-x) + np.argsort(x)[-2:].sum() + np.median(x)

    x = np.array([3.0, -1, 4, 1, 5])
    np.testing.assert_equal(cm.iterate(step, cm.asarray(x), 2).state.compute(), step(step(x)))


def test_empty_operands_and_selections():
    empty, X = np.zeros((0, 3)), np.ones((2, 3))
    results = cm.sort(empty), cm.argsort(empty, 0), *cm.topk(X, 0), cm.argsort(X)[:, 3:]
    assert [each.shape for each in cm.compute(*results)] == [(0, 3), (0, 3), (2, 0), (2, 0), (2, 0)]
    assert np.isnan(cm.median(empty, axis=0).compute()).all()


def test_only_the_other_axis_keeps_its_ids():
    table = cm.asarray(pd.DataFrame([[3, 1], [0, 2]], index=["a", "b"], columns=["x", "y"]))
    for result in (cm.sort(table), *cm.topk(table, 1), cm.median(table, 1, keepdims=True)):
        assert (result.row_labels.tolist(), result.column_labels) == (["a", "b"], None)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda X: cm.topk(X, 4), ValueError, "k must be at most 3"),
        (lambda X: cm.topk(X, 1.5), TypeError, "whole number"),
        (lambda X: cm.topk(X, 1, largest="no"), TypeError, "True or False"),
        (lambda X: cm.sort(X, axis=2), ValueError, "axis 2"),
        (lambda X: cm.sort(X, kind="bubble"), ValueError, "kind"),
        (lambda X: cm.partition(X, 3), ValueError, "kth 3"),
        (lambda X: cm.argpartition(X, 1.0), TypeError, "integer"),
        (lambda X: cm.quantile(X, 1.5), ValueError, "range"),
        (lambda X: cm.percentile(X, 5, method="best"), ValueError, "valid method"),
    ],
)
def test_bad_arguments_are_refused_on_the_users_line(call, error, message):
    with pytest.raises(error, match=f"test_sorting.py.*{message}"):
        call(cm.ones((2, 3)))
