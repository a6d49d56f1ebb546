import json

import numpy as np
import pytest
from scipy import io, sparse

import cumulon as cm
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.plans.operators.graphs.semirings import (
    SEMIRINGS,
    MaskedSemiringProduct,
    SemiringProduct,
)
from cumulon.tiles.kernels.graphs import compiling
from cumulon.tiles.kernels.graphs import semirings as kernels
from cumulon.tiles.sparse import compact
from tests.support.helpers import hand_plan, products_of, same_bits
from tests.support.marks import slow, slow_except
from tests.support.simulated import SimulatedCluster

RULES = {
    "min_plus": (min, lambda a, b: a + b, np.inf),
    "max_plus": (max, lambda a, b: a + b, -np.inf),
    "max_times": (max, lambda a, b: a * b, -np.inf),
    "min_second": (min, lambda a, b: b, np.inf),
    "or_and": (max, lambda a, b: bool(a and b), False),
}


def graph(rows, columns, seed=0):
    """Crowded in one corner, empty in another, and with stored zeros in half of its rows."""
    rng = np.random.default_rng(seed)
    share = np.outer(np.linspace(1, 0, rows), np.linspace(1, 0, columns))
    down, across = np.nonzero(rng.random((rows, columns)) < share)
    values = rng.integers(-2, 3, len(down)).astype(float)
    values[(values == 0) & (down < rows // 3)] = 4
    return sparse.csr_array((values, (down, across)), (rows, columns))


def entries(matrix, none=None):
    if not sparse.issparse(matrix):
        return {at: value for at, value in np.ndenumerate(matrix) if value != none}
    found = matrix.tocoo()
    return dict(zip(zip(*found.coords, strict=True), found.data, strict=True))


def by_definition(left, right, semiring):
    reduce, combine, none = RULES[semiring]
    found, second = {}, entries(right, none)
    for (i, k), a in entries(left, none).items():
        for j in (j for j in range(right.shape[1]) if (k, j) in second):
            found[i, j] = reduce(found.get((i, j), none), combine(a, second[k, j]))
    return found


def in_parts(tile=5, **outputs):
    program = cm.Program(**outputs)
    plan = hand_plan(program, tile, lambda job: (2, 1, 2))
    return cm.run(program, SimulatedCluster(1, 2), plan=plan)


def operators(matrix):
    return [s.op.op for job in cm.Program(x=matrix).template.jobs for s in products_of(job)]


@pytest.mark.parametrize("semiring", RULES)
@pytest.mark.parametrize("kinds", ["sd", "ds", "ss", "dd"])
def test_products_follow_the_definition_in_partial_results(semiring, kinds):
    none, sides = RULES[semiring][2], [graph(11, 13), graph(13, 7, 1)]
    for at in (at for at, kind in enumerate(kinds) if kind == "d"):
        sides[at] = np.where(sides[at].toarray() == 1, none, sides[at].toarray()).astype(float)
    left, right = sides
    turned = (cm.asarray(side.T).T for side in sides)
    result = in_parts(
        plain=cm.matmul(left, right, semiring=semiring),
        turned=cm.matmul(*turned, semiring=semiring),
    )
    expected = by_definition(left, right, semiring)
    if semiring == "or_and":
        expected = {at: value for at, value in expected.items() if value}
    for found in result.values():
        assert sparse.issparse(found) == (kinds == "ss")
        assert entries(found, none) == expected


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(compiling, "MAX_INTERPRETED_STEPS", 0)


@pytest.mark.parametrize("name", slow_except(RULES, "min_plus"))
@pytest.mark.parametrize("form", slow_except(["csr", "csc", "coo"], "csr"))
def test_compiled_loops_follow_the_definition_for_any_frontier(name, form, compiled):
    rng, tile, none = np.random.default_rng(0), graph(60, 40), RULES[name][2]
    tile.data[::97] = -none if name == "min_plus" else 5
    for active in (1, 25, 60):
        x = np.where(rng.permutation(60) < active, rng.random(60) + 1, none)[None]
        total, ring = np.full((1, 40), none), kernels.Semiring(*SEMIRINGS[name])
        kernels.join_product(ring, total, x, tile.asformat(form), True)
        expected = by_definition(x, tile, name)
        assert entries(total, none) == {at: v for at, v in expected.items() if v != none}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32"])
@pytest.mark.parametrize("combine", ["add", "multiply", "first", "second"])
def test_compiled_and_interpreted_loops_give_the_same_bits(dtype, combine, monkeypatch):
    rng, tile = np.random.default_rng(0), abs(graph(30, 20)).astype(np.uint8)
    x = (9 * rng.random((2, 30))).astype(dtype)
    x[0, 3] = np.nan if x.dtype.kind == "f" else 0
    ring, totals = kernels.Semiring("maximum", combine, False), []
    for limit in (np.inf, 0):
        monkeypatch.setattr(compiling, "MAX_INTERPRETED_STEPS", limit)
        totals.append(np.full((2, 20), ring.identity(x.dtype)))
        kernels.join_product(ring, totals[-1], x, tile, True)
    assert same_bits(*totals)


class Watched:
    """An array that notes which of its elements are read."""

    def __init__(self, array, reads):
        self.array, self.reads = array, reads

    def __len__(self):
        return len(self.array)

    def __getitem__(self, at):
        self.reads.append(at)
        return self.array[at]


@pytest.mark.parametrize(
    "step",
    [
        lambda A, d: cm.matmul(A, d, semiring="min_plus"),
        lambda A, d: cm.matmul(d, A.T, semiring="min_plus"),
        lambda A, d: cm.where(A > 0, A + d, np.inf).min(axis=1),
    ],
)
def test_a_long_loop_visits_only_the_edges_of_its_frontier(step, monkeypatch):
    n, reads = 80, []
    # Only an interpreted loop can be watched, and earlier tests may have had it compiled.
    monkeypatch.setattr(compiling, "MAX_INTERPRETED_STEPS", np.inf)
    monkeypatch.setattr(
        kernels, "arrays_of", lambda t: (t.data, Watched(t.indices, reads), t.indptr)
    )
    A, start = cm.asarray(sparse.eye_array(n, k=-1)), np.where(np.arange(n), np.inf, 0)
    result = in_parts(n, d=cm.iterate(lambda d: step(A, d), start, 16).state)
    assert entries(result["d"], np.inf) == {(16,): 16}
    assert len(reads) == 16


def test_a_small_frontier_is_looked_up_in_a_coo_tile():
    tile, x = graph(60, 60).tocoo(), np.where(np.arange(60) % 29 == 1, 0.5, np.inf)[None]
    kernels.join_product(
        kernels.Semiring("minimum", "add"), total := np.full((1, 60), np.inf), x, tile, True
    )
    assert entries(total, np.inf) == by_definition(x, tile, "min_plus")
    assert len(kernels._within_reach(tile, x[0] < 1)[0]) == np.isin(tile.row, [1, 30, 59]).sum()


def test_dtypes_vectors_and_an_empty_axis():
    A = sparse.csr_array(np.array([[0, 2], [0, 0]], np.int8))
    x = np.array([5, 7], np.int32)
    found = cm.compute(
        cm.matmul(A, x, semiring="min_second"),
        cm.matmul(x, A, semiring="max_plus"),
        cm.matmul(A, x.astype(np.float32), semiring="max_times"),
        cm.matmul(x, x, semiring="min_plus"),
        cm.matmul(A, cm.asarray(-A)[0], semiring="min_plus"),
        cm.matmul(np.ones((2, 0)), np.ones(0), semiring="min_plus"),
    )
    assert [(each.dtype.name, each.tolist()) for each in found] == [
        ("int32", [7, 2**31 - 1]),
        ("float64", [-np.inf, 7]),
        ("float32", [14, -np.inf]),
        ("float64", 10),
        ("float64", [0, np.inf]),
        ("float64", [np.inf, np.inf]),
    ]


def test_a_graph_for_the_queue_has_its_semirings_and_no_others():
    A = cm.asarray(graph(9, 9))
    program = cm.Program(x=cm.matmul(A, A, semiring="max_plus", split=(1, 1, 2)))
    text = json.dumps(to_graph(program))
    assert entries(cm.run(from_graph(json.loads(text), None))["x"]) == entries(cm.run(program)["x"])
    for old, new in [('"add"', '"load"'), ('"is_sparse": true', '"is_sparse": false')]:
        with pytest.raises(ValueError, match="SemiringProduct"):
            from_graph(json.loads(text.replace(old, new)), None)


@pytest.mark.parametrize("name", ["plus_times", "MIN_PLUS", np.minimum, ["min_plus"]])
def test_an_unknown_semiring_is_refused(name):
    with pytest.raises(ValueError, match="semiring is one of 'min_plus'"):
        cm.matmul(np.eye(2), np.eye(2), semiring=name)


def test_a_mask_or_a_selection_limits_what_is_computed():
    left, right = graph(11, 13).toarray(), graph(13, 12, 1).toarray()
    mask, whole = graph(11, 12, 2), (left[:, :, None] + abs(right)).min(axis=1)
    lazy = cm.matmul(left, abs(right), semiring="min_plus")
    masked = cm.where(mask, lazy, 0)
    assert [type(op) for op in operators(masked)] == [MaskedSemiringProduct]
    assert cm.Program(x=lazy[2:4]).template.flops < cm.Program(x=lazy).template.flops / 4
    assert entries(in_parts(x=masked)["x"]) == entries(whole * (mask != 0).toarray(), 0)
    assert np.array_equal(lazy[2:4, 1:].compute(), whole[2:4, 1:])
    assert np.array_equal(cm.diag(lazy[:, :11]).compute(), whole.diagonal())


def test_a_mask_limits_a_product_of_sparse_matrices():
    A, mask = graph(70, 70), graph(70, 70, 1)
    masked = cm.asarray(mask) * cm.matmul(A, A, semiring="max_plus")
    assert [type(op) for op in operators(masked)] == [MaskedSemiringProduct]
    whole = cm.matmul(A, A, semiring="max_plus").compute().toarray()
    assert entries(in_parts(30, x=masked)["x"]) == entries(mask.toarray() * whole, 0)


G = graph(12, 12)
UNIT = sparse.csr_array((np.zeros(12), (np.arange(12), np.arange(12))))
"""The identity of min-plus."""


def edges_of(matrix):
    return cm.matmul(matrix, UNIT, semiring="min_plus")


def test_stored_zeros_last_through_steps_that_keep_a_matrixs_entries():
    order, A = np.random.default_rng(0).permutation(12), cm.asarray(G)
    cases = {
        "turned": (A.T, G.T),
        "scaled": (abs(-2 * A.astype(np.float32)), abs(2 * G)),
        "taken": (A[order][:, order], G[order][:, order]),
        "picked": (A[cm.asarray(order) + 0], G[order]),
        "stacked": (cm.concat([A[:7], A[7:]]), G),
        "squared": (edges_of(A), G),
        "filtered": (cm.where(A >= 0, A, 0) * (A != 0), compact(G.maximum(0))),
    }
    result = in_parts(**{name: edges_of(lazy) for name, (lazy, _) in cases.items()})
    for name, (_, expected) in cases.items():
        assert entries(result[name]) == entries(expected, 0), name


@pytest.mark.parametrize("on_nodes", [False, True])
@pytest.mark.parametrize("suffix", [slow("mtx"), "npz", "edges"])
def test_stored_zeros_last_through_files(suffix, on_nodes, tmp_path, monkeypatch):
    if on_nodes:
        monkeypatch.setattr("cumulon.tiles.formats.limits.MAX_HELD_ENTRIES", 0)
    path, stored = (
        tmp_path / f"g.{suffix}",
        entries(G) | {(11, 11): 0.0, (10, 10): 1.0, (9, 9): 1.0},
    )
    whole = sparse.coo_array((list(stored.values()), np.transpose(list(stored))))
    if suffix == "edges":
        path.write_text("".join(f"{i} {j} {w}\n" for (i, j), w in stored.items()))
    else:
        (io.mmwrite if suffix == "mtx" else sparse.save_npz)(path, whole)
    assert entries(in_parts(x=edges_of(cm.load(path)))["x"]) == stored
    cm.run(cm.Program(x=cm.load(path)), out=tmp_path / "out")
    (saved,) = (tmp_path / "out").glob("x.*")
    assert entries(edges_of(cm.load(saved)).compute()) == stored


def test_stored_zeros_last_through_spills_and_the_bucket(tmp_path):
    twice = cm.iterate(edges_of, cm.asarray(G), 4).state
    program = cm.Program(x=twice)
    plan = hand_plan(program, 5, lambda job: (2, 1, 2), syncs=[1])
    calm = SimulatedCluster(1, 2, store_bytes=0)
    assert entries(cm.run(program, calm, plan=plan)["x"]) == entries(G)
    losses = {calm.events // 2: ["t0", "t1"]}
    cluster = SimulatedCluster(1, 2, losses=losses)
    result = cm.run(program, cluster, plan=plan, workdir=tmp_path, store="bucket")
    assert entries(result["x"]) == entries(G)


@pytest.mark.slow
def test_stored_zeros_last_through_persisting(refilled):
    kept = (2 * cm.asarray(G)).persist(cluster := refilled(0))
    assert entries(cm.run(cm.Program(x=edges_of(kept)), cluster, tile=5)["x"]) == entries(2 * G)


def test_other_programs_get_the_same_bits_with_or_without_stored_zeros():
    x, bare = np.random.default_rng(0).normal(size=12), G.copy()
    bare.eliminate_zeros()
    x[3] = np.inf

    def results(A):
        lazy = [A @ x, x @ A, A * x, 1 / A, A.min(axis=0), A.argmax(axis=1), (A == 0).sum(), A @ A]
        found = in_parts(**{f"x{at}": each for at, each in enumerate([*lazy, (-A).T, A > 0])})
        return [each.toarray() if sparse.issparse(each) else each for each in found.values()]

    assert all(map(same_bits, results(cm.asarray(G)), results(cm.asarray(bare))))


LINES = {
    "labels": lambda A, d, k: np.where(A > 0, k, 70).min(axis=1),
    "distances": lambda A, d, k: np.where(A > 0, A + d, np.inf).min(axis=1),
    "any weight": lambda A, d, k: np.where(A != 0, d + A, np.inf).min(axis=1),
    "negated": lambda A, d, k: np.where(A == 0, -1.5, A * d[:, None]).max(axis=0),
    "own label": lambda A, d, k: np.where(A.T, k, k[:, None]).max(axis=1),
    "lightest edge": lambda A, d, k: np.where((A > 0) & (A < 4), A, 9).min(axis=0),
    "real fill": lambda A, d, k: np.where(A < 0, k, np.nan).min(axis=1),
    "integers": lambda A, d, k: np.where(A > 0, (A > 0) + k, 2**40).min(axis=1),
    "booleans": lambda A, d, k: np.where(~(A > 0), False, k > 60).max(axis=1),
    "everything": lambda A, d, k: np.where(A > 0, k, -1).max(),
}


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("odd", [np.inf, slow(-np.inf), np.nan])
def test_a_masked_reduction_is_a_product_with_numpys_result(name, odd):
    rng, A = np.random.default_rng(1), graph(70, 70)
    A = sparse.vstack([np.full((1, 70), 2.0), A[1:]], "csr")
    A.data[200::400] = -odd
    d, k = rng.normal(size=70), rng.permutation(70).astype(np.int32) + 30
    d[rng.random(70) < 0.5], d[40] = np.inf, odd
    k = k.astype(np.int64) if name == "integers" else k
    lazy = LINES[name](*map(cm.asarray, (A, d, k)))
    assert [type(op) for op in operators(lazy)] == [SemiringProduct]
    with np.errstate(invalid="ignore"):
        expected = LINES[name](A.toarray(), d, k)
    np.testing.assert_array_equal(in_parts(30, x=lazy)["x"], expected, strict=True)


def test_a_masked_reduction_still_finds_overflow_and_leaves_other_masks_alone():
    A, B = (cm.asarray(graph(70, 70, seed).astype(np.int8)) for seed in (0, 1))
    k = cm.full(70, 126, np.int8)
    with pytest.raises(OverflowError):
        cm.where(A > 0, A + k, 0).max(axis=1).compute()
    assert cm.where(A == 1, A + k, 0).max().compute() == 127
    assert operators(cm.where(B > 0, A + k, 0).max(axis=1)) == []


@pytest.mark.parametrize("name", slow_except(LINES, "labels"))
def test_a_masked_reduction_of_ten_million_nodes_can_be_planned(name):
    n = 10**7
    lazy = LINES[name](cm.placeholder((n, n), 16 / n), cm.placeholder(n), cm.arange(n))
    assert cm.Program(x=lazy).template.flops < 200 * n
    assert "job" in str(cm.explain(cm.Program(x=lazy))).lower()


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("rows", "columns"), [(0, 2), (2, 0)])
def test_a_product_without_rows_or_columns_is_empty(rows, columns, kind):
    A, B = kind(np.ones((rows, 3))), sparse.csr_array(np.ones((3, columns)))
    assert cm.matmul(A, B, semiring="min_plus").compute().shape == (rows, columns)
