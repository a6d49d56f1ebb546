"""Each rewrite is proved with SymPy on matrices of symbols, and seen to save flops."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import sympy

import cumulon as cm
from cumulon.plans.physical.evaluation import compute_block
from cumulon.plans.physical.layout import group_into_blocks
from cumulon.plans.rewrites import rewrite
from cumulon.tiles.grid import region_shape
from cumulon.tiles.kernels.products import Multiplier
from tests.support.eager import EAGER, EagerProgram
from tests.support.helpers import assert_close, hand_plan, relative_error
from tests.support.marks import slow
from tests.unit.plans.symbolic import evaluate


def matrices():
    """X, M, F and S are sparse, and F has a full column."""
    rng = np.random.default_rng(0)
    shapes = {"X": (8, 6), "M": (8, 6), "S": (6, 6)}
    sparse = {n: scipy.sparse.random_array(s, density=0.17, rng=rng) for n, s in shapes.items()}
    sparse["F"] = scipy.sparse.csr_array(np.eye(8, 6) + np.eye(1, 6))
    shapes = {"D": (8, 6), "B": (6, 6), "W": (8, 2), "H": (2, 6), "V": (6, 2)}
    shapes |= {"u": 8, "v": 6, "s": 6, "c": ()}
    arrays = sparse | {name: 1 + rng.random(shape) for name, shape in shapes.items()}
    return SimpleNamespace(**{name: cm.asarray(array) for name, array in arrays.items()})


REWRITES = {
    "chain": lambda m: m.D @ m.B @ m.v,
    "chain through transposes": lambda m: (m.D @ m.B).T @ m.u,
    "chain by sparsity": lambda m: m.X @ (m.S @ m.B),
    "transposed twin": lambda m: cm.tanh(m.D @ m.V) + (m.V.T @ m.D.T).T,
    "power applied": lambda m: cm.linalg.matrix_power(m.B, 3) @ m.v,
    "power of low rank": lambda m: cm.linalg.matrix_power(m.V @ m.H, 2),
    "repeated factors": lambda m: m.S @ m.B @ m.S @ m.B,
    "symmetric": lambda m: m.D.T @ m.D,
    "symmetric chain": lambda m: m.V.T @ m.D.T @ m.D @ m.V,
    "sum of a product": lambda m: (m.D @ m.B).sum(),
    "mean of a product's rows": lambda m: (m.D @ m.B).mean(axis=1),
    "trace": lambda m: cm.trace(m.D.T @ m.X),
    "rotated trace": lambda m: cm.trace(m.V @ m.H @ m.B),
    "diagonal": lambda m: cm.diag(cm.tanh(m.D @ m.B @ m.D.T + m.u[:, None]) - m.u),
    "off-diagonal": lambda m: cm.diag(m.W @ m.H, 1),
    "rows": lambda m: (m.W @ m.H + m.v)[[1, 5]],
    "columns": lambda m: cm.tanh(m.W @ m.H * m.u[:, None])[:, 1::3],
    "mask": lambda m: m.M * (m.W @ m.H),
    "mask of a function": lambda m: m.M.T * cm.tanh(m.X - m.W @ m.H + m.v).T,
    "mask of what is needed whole": lambda m: cm.where(m.M.T, (m.W @ m.H).T, 0) + m.H.T @ m.W.T,
    "absent as mask": lambda m: cm.where(m.M == 0, 0, m.M - m.W @ m.H),
    "quotient": lambda m: m.M / (m.W @ m.H + 1),
    "corner": lambda m: (m.W @ m.H)[:2, :3],
    "pattern as mask": lambda m: (m.M != 0) * (m.M - m.W @ m.H),
    "centred": lambda m: (m.X - m.v) @ m.V,
    "centred on the right": lambda m: m.W.T @ (m.X - m.v),
    "centred by rows": lambda m: (m.u[:, None] - m.X) @ m.v,
    "standardised": lambda m: ((m.X - m.v) / m.s) @ m.V,
    "covariance": lambda m: (m.X - m.v).T @ (m.X - m.v),
    "covariance with a full column": lambda m: (m.v - m.F).T @ (m.F + m.s),
    "sum of centred": lambda m: (m.X - m.v).sum(axis=0),
    "sparse plus low rank": lambda m: (m.X - m.W @ m.H) @ m.v,
    "teleport": lambda m: (0.75 * m.S + 0.25 * cm.ones((6, 6))) @ m.v,
    "plus a number": lambda m: (m.X + 2) @ m.v,
    "projection": lambda m: (cm.eye(8) - m.W @ m.W.T) @ m.u,
    "diagonal factor": lambda m: m.D @ cm.diag(m.s),
    "scaled": lambda m: -(m.D / m.c) @ m.v,
    "scaled product": lambda m: (m.D.T @ m.D / 8) @ m.v,
    "absent entries": lambda m: cm.tanh(m.X - m.v).sum(axis=0),
    "absent entries in all": lambda m: ((m.X - m.v) ** 2 * m.s).sum(),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_is_an_identity(name):
    lazy = REWRITES[name](matrices())
    (rewritten,), _ = rewrite([lazy.node], EAGER)
    assert rewritten != lazy.node
    before, after = evaluate([lazy.node, rewritten])
    assert {sympy.expand(difference) for difference in (before - after).flat} == {0}
    results = [cm.run(EagerProgram(Y=lazy, rewrite=on), tile=4)["Y"] for on in (True, False)]
    assert_close(*(y.toarray() if scipy.sparse.issparse(y) else y for y in results))


@pytest.mark.parametrize(
    "name", [name for name in REWRITES if "absent" not in name and "full" not in name]
)
def test_a_rewrite_saves_flops(name):
    lazy = REWRITES[name](matrices())
    assert EagerProgram(Y=lazy).template.flops < EagerProgram(Y=lazy, rewrite=False).template.flops


@pytest.mark.parametrize(
    "expression",
    [
        lambda X, V, mean: (X - mean) @ V,
        lambda X, V, mean: ((X - mean) / 2) @ V[:, 0],
        lambda X, V, mean: (X - np.ones((400, 1)) @ mean[None]) @ V,
        lambda X, V, mean: (X - mean).T @ (X - mean),
        lambda X, V, mean: ((X - mean) ** 2).sum(axis=0) + (X - mean).sum(axis=0),
    ],
)
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_no_rewrite_cancels_a_large_mean_away(expression, kind):
    rng = np.random.default_rng(0)
    X, V = 1e8 + rng.normal(size=(400, 60)), rng.normal(size=(60, 2))
    mean = X.mean(axis=0)
    lazy = expression(cm.asarray(kind(X)), cm.asarray(V), cm.asarray(mean))
    assert relative_error(lazy.compute(tile=50), expression(X, V, mean)) < 1e-14


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sign", [1, slow(-1)])
def test_a_sparse_matrix_with_a_column_of_timestamps_keeps_its_covariance(axis, sign):
    rng = np.random.default_rng(0)
    a = scipy.sparse.random_array((2000, 60), density=0.02, rng=rng).toarray()
    a[:, 0] = 1e8 + rng.normal(size=2000)
    a, weights = a.T if axis else a, rng.random(a.shape[axis])[:, None]
    mean = a.mean(axis=axis, keepdims=True)

    def products(X):
        centred = X - mean if sign == 1 else mean - X
        return centred.T @ (weights * centred), centred @ centred.T

    X = cm.asarray(scipy.sparse.csr_array(a))
    for lazy, expected in zip(products(X), products(a), strict=True):
        assert "inside its operand" in str(cm.Program(Y=lazy).template.rewrites)
        assert relative_error(lazy.compute(tile=700), expected) < 1e-12


@pytest.mark.parametrize(
    "offset",
    [
        lambda ones, mean: ones @ mean[None],
        lambda ones, mean: ones * mean,
        lambda ones, mean: (mean[:, None] @ ones.T).T,
        lambda ones, mean: (2 * ones) @ (mean[None] / 2),
    ],
)
def test_a_covariance_survives_however_the_centring_is_written(offset):
    rng = np.random.default_rng(0)
    a = scipy.sparse.random_array((1500, 50), density=0.004, rng=rng).toarray()
    a[:, -1] = 1.7e9 + rng.normal(size=1500)
    X = cm.asarray(scipy.sparse.csr_array(a))
    centred = X - offset(cm.ones((1500, 1)), X.mean(axis=0))
    assert relative_error((centred.T @ centred / 1500).compute(), np.cov(a.T, bias=True)) < 1e-5


def test_a_full_column_takes_nothing_from_the_value_of_an_absent_entry():
    a = np.zeros((100, 50))
    a[:, 0] = 2
    total = cm.log(cm.asarray(scipy.sparse.csr_array(a))).sum(axis=0)
    assert cm.Program(Y=total).template.rewrites
    assert_close(total.compute(), [100 * np.log(2)] + [-np.inf] * 49)


def test_a_mask_leaves_nan_where_numpy_has_it():
    M = cm.asarray(scipy.sparse.csr_array(([np.nan], ([0], [0])), shape=(9, 9)))
    result = (M * (cm.zeros((9, 2)) @ cm.ones((2, 9)))).compute()
    assert (result.nnz, np.isnan(result[0, 0])) == (1, True)


def tasks_of(job, layout):
    """Runs a job's tasks on tiles of ones, and returns every read."""
    reads = []

    def request(matrix, i, j):
        reads.append((matrix, i, j))
        return lambda: np.ones(region_shape(layout.grid(matrix).region(i, j)))

    split = layout.split(job)
    for block in group_into_blocks(layout.all_tiles(job.output), split, 1, job.is_symmetric):
        list(compute_block(job, layout.tiling, split.inner, block, request))
    return reads


@pytest.mark.parametrize("width", [(), (2,)])
def test_a_gradient_reads_each_tile_of_x_once(width):
    X, v, y = cm.placeholder((40, 8)), cm.placeholder((8, *width)), cm.placeholder((40, *width))
    program = cm.Program(g=X.T @ (1 / (1 + cm.exp(-(X @ v))) - y))
    layout = hand_plan(program, 4, lambda _: (1, 1, 3)).layout(program.template)
    (job,) = program.template.jobs
    x = [matrix.shape for matrix in program.template.matrices].index((40, 8))
    reads = [read for read in tasks_of(job, layout) if read[0] == x]
    assert len(reads) == len(set(reads)) == 10 * 2
    assert layout.read_factors[0][x] == 1


@pytest.mark.parametrize("split", [(1, 1, 1), (2, 2, 2), (3, 1, 1)])
def test_a_symmetric_product_multiplies_one_triangle_of_tiles(split, monkeypatch):
    calls, add_product = [], Multiplier.add_product
    monkeypatch.setattr(Multiplier, "add_product", lambda *a: calls.append(1) or add_product(*a))
    X = cm.placeholder((20, 12))
    program = cm.Program(G=X.T @ X)
    tasks_of(
        program.template.jobs[0], hand_plan(program, 2, lambda _: split).layout(program.template)
    )
    assert len(calls) == 10 * (6 * 7 // 2)


def test_a_chain_of_element_wise_steps_allocates_one_tile():
    x = cm.placeholder((1000, 1000))
    for _ in range(5):
        x = cm.tanh(2 * x + 1)
    program = cm.Program(x=x)
    layout = hand_plan(program, 1000, lambda _: (1, 1, 1)).layout(program.template)
    tracemalloc.start()
    tasks_of(program.template.jobs[0], layout)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The tile that is read, one more, and a block.
    assert peak_bytes < 2.2 * 1000 * 1000 * 8


def test_a_fixed_split_is_kept_and_its_product_is_not_taken_apart():
    A, B, x = cm.placeholder((3000, 3000)), cm.placeholder((3000, 3000)), cm.placeholder(3000)
    program = cm.Program(y=(cm.matmul(A, B, split=(5, 5, 5)) + 1) @ x)
    options = {"machine": "c1.medium", "market": "ec2-2014", "primary": 1, "max_transient": 2}
    layout = cm.optimize(program, **options).workload.layout
    assert (layout.splits[0], layout.read_factors[0]) == ((5, 5, 5), {0: 5, 1: 5})
    a = np.arange(49.0).reshape(7, 7)
    assert_close(cm.matmul(a, a, split=(2, 3, 7)).compute(), a @ a)


@pytest.mark.parametrize("keeps_few", [False, True])
def test_a_note_claims_the_saving_of_a_triangle_only_if_one_is_computed(keeps_few):
    X = cm.placeholder((200_000, 768))
    Y = np.argsort(2 * X @ X.T)[:, :5] if keeps_few else 2 * X @ X.T
    rewritten, written = (cm.Program(Y=Y, rewrite=each).template for each in (True, False))
    assert rewritten.flops / written.flops == pytest.approx(1 if keeps_few else 0.5, 0.002)
    assert any("saving" in note for note in rewritten.rewrites) != keeps_few
