import warnings

import numpy as np
import pytest
import scipy.sparse as sp

import cumulon as cm
from cumulon.tiles.sparse import compact
from tests.support.helpers import assert_close
from tests.support.simulated import SimulatedCluster

NAN = np.nan


def random_sparse(rows, columns, density, seed=0):
    return sp.random_array((rows, columns), density=density, rng=seed, format="csr")


def test_a_large_sparse_identity_times_a_row_stays_sparse():
    result = (cm.asarray(sp.eye_array(50_000)) * cm.full((1, 50_000), 2.0)).compute()
    assert (result.format, result.nnz, result.sum()) == ("csr", 50_000, 100_000)


@pytest.mark.parametrize("tile", [1, 2])
def test_only_an_absent_entry_cancels_nan(tile):
    B = [[1, NAN], [2, 3]]
    assert_close((cm.eye(2) @ B).compute(tile=tile), [[1, NAN], [2, NAN]])
    assert_close((cm.asarray(sp.eye_array(2)) @ B).compute(tile=tile), [[1, NAN], [2, 3]])


def test_a_dense_identity_spreads_nan_at_any_size():
    B = np.ones((300, 300))
    B[0, 0] = NAN
    assert np.isnan((cm.eye(300) @ B).compute()[:, 0]).all()


def test_dividing_by_a_dense_matrix_keeps_numpys_meaning_and_a_sparse_result():
    A = sp.csr_array([[1.0, 0, 3], [0, 0, 0], [0, 2, 0]])
    lazy = cm.asarray(A)
    result = (lazy / lazy.sum(axis=1, keepdims=True)).compute()
    assert_close(result.toarray(), [[0.25, 0, 0.75], [NAN] * 3, [0, 1, 0]])


@pytest.mark.parametrize("kind", [sp.coo_matrix, sp.csc_array, sp.lil_array, sp.dia_matrix])
def test_any_scipy_format_goes_in_and_csr_comes_out(kind):
    a = np.triu(np.arange(25).reshape(5, 5), 3)
    result = cm.asarray(kind(a)).T.compute(tile=3)
    assert isinstance(result, sp.csr_array)
    assert_close(result.toarray(), a.T)


def test_explicit_zeros_and_repeated_entries_are_no_special_case():
    A = sp.csr_array(([0.0, 1, 2], [0, 1, 1], [0, 3, 3, 3, 3]), shape=(4, 4))
    assert (cm.asarray(A) * NAN).compute().nnz == 1
    assert cm.asarray(A).max().compute() == 3


def test_each_tile_takes_the_format_of_its_own_density():
    a = np.eye(20)
    a[:10, :10] = 1
    cluster = SimulatedCluster(1, 0)
    kept = (2 * cm.asarray(sp.csr_array(a))).persist(cluster, tile=10)
    store = cluster.agents["p0"].runs[cluster.run].store
    formats = {key[2:]: sp.issparse(store.get(key)) for key in store.tile_keys()}
    assert formats == {(0, 0): False, (1, 1): True}
    kept.unpersist()
    assert not np.signbit(compact(-np.eye(2))[0, 1])


@pytest.mark.parametrize("tile", [4, None])
def test_a_laplacian_is_sparse(tile):
    S = random_sparse(30, 30, 0.05)
    lazy, a = cm.asarray(S), S.toarray()
    result = (cm.diag(lazy.sum(axis=1)) - lazy + cm.eye(30, k=-5) / 2).compute(tile=tile)
    assert_close(result.toarray(), np.diag(a.sum(axis=1)) - a + np.eye(30, k=-5) / 2)


def test_a_persisted_matrix_stays_sparse_under_another_tiling():
    A = random_sparse(30, 20, 0.1)
    kept = cm.asarray(A).persist(SimulatedCluster(2, 0), tile=7)
    assert_close((kept * 2).compute(tile=9).toarray(), 2 * A.toarray())


def test_estimated_densities_are_near_the_true_ones_and_set_flops_and_bytes():
    A, B = random_sparse(800, 600, 0.01), random_sparse(600, 700, 0.02, seed=1)
    template = cm.Program(C=cm.asarray(A) @ cm.asarray(B)).template
    product = A @ B
    assert template.matrices[-1].density == pytest.approx(product.nnz / (800 * 700), rel=0.05)
    assert template.matrices[-1].nbytes == pytest.approx(12 * product.nnz, rel=0.05)
    multiplications = (A != 0).sum(axis=0) @ (B != 0).sum(axis=1)
    assert template.flops == pytest.approx(2 * multiplications, rel=0.05)


@pytest.mark.parametrize(
    "expression",
    [
        lambda X, W, H: (X * (W @ H)).sum(),
        lambda X, W, H: X.std(axis=0),
        lambda X, W, H: X.var(),
        lambda X, W, H: ((X - X.mean(axis=0)) ** 2).sum(),
        lambda X, W, H: ((X - X.mean(axis=0)) / X.std(axis=0)) @ H.T,
        lambda X, W, H: (cm.diag(X.sum(axis=1)) - X) @ W,
        lambda X, W, H: cm.diag(W[:, 0]) @ X @ cm.diag(H[0]),
        lambda X, W, H: cm.concat([X, W], axis=1)[::2].argmax(axis=1),
        lambda X, W, H: cm.nanmean(cm.log1p(abs(X)), axis=1),
        lambda X, W, H: (W @ H)[:3],
        lambda X, W, H: (W @ H)[:1000, :1000],
        lambda X, W, H: (X / (W @ H + 1e-9)) @ H.T,
        lambda X, W, H: cm.where(X > 0, X * cm.log(X / (W @ H)), 0).sum(),
        lambda X, W, H: cm.where(X == 0, 0, X - W @ H) @ H.T,
        lambda X, W, H: cm.diag(X.sum(axis=1)) - X,
        lambda X, W, H: X - cm.diag(cm.diag(X)) + 2 * cm.eye(len(X), k=1),
    ],
)
def test_work_and_stored_bytes_follow_the_entries_and_not_the_shape(expression):
    n = 200_000
    X, W, H = cm.placeholder((n, n), 2.5e-5), cm.placeholder((n, 16)), cm.placeholder((16, n))
    result = expression(X, W, H)
    template = cm.Program(Y=result).template
    assert template.flops < 1e8
    assert max(matrix.nbytes for matrix in template.matrices) < 1e8


def test_a_dense_function_of_a_sparse_matrix_is_made_tile_by_tile_and_never_stored():
    n = 200_000
    X, W, H = cm.placeholder((n, n), 2.5e-5), cm.placeholder((n, 16)), cm.placeholder((16, n))
    error = X - W @ H
    template = cm.Program(
        a=abs(error).max(), b=cm.tanh(error) @ H.T, c=cm.linalg.norm(error)
    ).template
    assert max(matrix.nbytes for matrix in template.matrices) < 1e8


def test_an_output_too_large_to_return_is_refused_with_its_size_and_advice():
    X = cm.asarray(sp.eye_array(10**6))
    with pytest.raises(MemoryError, match=r"1,000,000 x 1,000,000 result needs 7\.28 TiB.*out="):
        (X + 1).compute()
    with pytest.raises(MemoryError, match=r"call \.compute"):
        np.asarray(X)


def test_a_graph_of_ten_million_nodes_fits_the_limit_on_tiles():
    n = 10**7
    A = sp.csr_array(([2.0, 3.0], ([0, n - 1], [n - 1, 5])), shape=(n, n))
    assert (cm.asarray(A) @ cm.arange(n)).sum().compute() == 2 * (n - 1) + 15


def test_a_plan_holds_for_other_densities_and_gives_way_to_a_dense_file():
    def program(X):
        return cm.Program(Z=(X - X.mean(axis=0)) @ cm.ones((200, 2)))

    def plan_for(density):
        options = {"machine": "c1.medium", "market": "ec2-2014", "primary": 1, "max_transient": 1}
        return cm.optimize(program(cm.placeholder((300, 200), density)), **options).plan

    sparse_plan, dense_plan = plan_for(0.01), plan_for(1)
    assert sparse_plan.structure != dense_plan.structure
    for plan, density in [(sparse_plan, 0.02), (sparse_plan, 0.9), (dense_plan, 0.01)]:
        X = random_sparse(300, 200, density)
        with warnings.catch_warnings(action="error"):
            result = cm.run(program(cm.asarray(X)), plan=plan)
        assert_close(result["Z"], (X - X.mean(axis=0)) @ np.ones((200, 2)))
    with pytest.warns(RuntimeWarning, match="other jobs than when it was planned"):
        assert_close(cm.run(program(cm.asarray(X.toarray())), plan=sparse_plan)["Z"], result["Z"])
