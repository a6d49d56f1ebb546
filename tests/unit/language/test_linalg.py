import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import cumulon as cm
from cumulon.language.semantics import tsqr
from tests.support.helpers import assert_close, same_bits
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster, jobs_in

SHAPES = [(200, 4), (61, 7), (7, 7), (5, 90), (40, 1), (1, 1), (1, 6), (0, 3), (3, 0)]


@pytest.fixture(autouse=True)
def many_bands(monkeypatch):
    monkeypatch.setattr(tsqr, "BAND_ELEMENTS", 1)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def test_solve_needs_no_regular_tile():
    ones = cm.linalg.solve(cm.eye(7) + cm.ones((7, 7)), cm.full(7, 8.0)).compute(tile=3)
    assert_close(ones, np.ones(7))
    flipped = cm.linalg.solve(cm.eye(7)[::-1], cm.arange(7.0)).compute(tile=3)
    assert flipped.tolist() == [6, 5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("shape", SHAPES)
def test_qr_is_numpys_with_a_positive_diagonal_and_the_same_bits_at_any_tile(shape):
    a = normal(*shape)
    q, r = np.linalg.qr(a)
    signs = np.sign(r.diagonal())
    results = [cm.compute(*cm.linalg.qr(a), tile=tile) for tile in (3, 16, None)]
    assert_close(results[0][0], q * signs)
    assert_close(results[0][1], r * signs[:, None])
    assert_close(cm.linalg.qr(a, "r").compute(), r * signs[:, None])
    assert all(same_bits(result[0], results[0][0]) for result in results)


@pytest.mark.parametrize("rank", [6, 3, 0])
def test_q_is_orthonormal_however_badly_conditioned(rank):
    a = (
        np.linalg.qr(normal(300, 6))[0]
        * np.logspace(0, -15, 6)
        * (np.arange(6) < rank)
        @ normal(6, 6)
    )
    q, r = cm.compute(*cm.linalg.qr(a), tile=50)
    assert np.abs(q.T @ q - np.eye(6)).max() < 1e-14
    assert np.abs(q @ r - a).max() < 1e-14


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tile", [4, slow(None)])
def test_svd_is_numpys_with_each_largest_entry_of_vh_positive(shape, tile):
    a = normal(*shape)
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    signs = np.sign([row[np.abs(row).argmax()] for row in vh])
    result = cm.compute(*cm.linalg.svd(a, full_matrices=False), tile=tile)
    for actual, expected in zip(result, (u * signs, s, vh * signs[:, None]), strict=True):
        assert_close(actual, expected)
    assert_close(cm.linalg.svd(a, compute_uv=False).compute(tile=tile), s)


@pytest.mark.parametrize("shape", SHAPES[:7])
@pytest.mark.parametrize("right", [(), (3,)])
def test_lstsq_is_numpys(shape, right):
    a, b = normal(*shape), normal(shape[0], *right)
    result = cm.compute(*cm.linalg.lstsq(a, b), tile=5)
    for actual, expected in zip(result, np.linalg.lstsq(a, b), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_lstsq_of_a_sparse_matrix_of_low_rank_finds_the_shortest_solution(dtype):
    a = np.repeat(np.eye(3), 20, axis=0).astype(dtype)[:, [0, 1, 2, 2]]
    b = np.arange(60).astype(dtype)
    x, _, rank, _ = cm.compute(*cm.linalg.lstsq(scipy.sparse.csr_array(a), b), tile=7)
    expected = np.linalg.lstsq(a, b)[0]
    assert (rank, x.dtype) == (3, expected.dtype)
    np.testing.assert_allclose(x, expected, rtol=1e-6)


@pytest.mark.parametrize("tile", [2, None])
def test_square_routines_agree_with_scipy(tile):
    a, b = normal(7, 7), normal(7, 2)
    g = a @ a.T
    values, vectors = scipy.linalg.eigh(g)
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(7)])
    pairs = [
        (cm.linalg.solve(a, b), scipy.linalg.solve(a, b)),
        (cm.linalg.inv(a), scipy.linalg.inv(a)),
        (cm.linalg.matrix_power(a, -2), scipy.linalg.inv(a @ a)),
        (cm.linalg.cholesky(np.tril(g)), scipy.linalg.cholesky(g, lower=True)),
        (cm.linalg.cholesky(np.triu(g), upper=True), scipy.linalg.cholesky(g)),
        (cm.linalg.eigh(np.triu(g), "U").eigenvalues, values),
        (cm.linalg.eigh(np.tril(g)).eigenvectors, vectors),
    ]
    for lazy, expected in pairs:
        assert_close(lazy.compute(tile=tile), expected)


@pytest.mark.parametrize(
    "call",
    [
        np.linalg.svd,
        lambda a: np.linalg.qr(a, "complete"),
        lambda a: np.linalg.qr(a, "raw"),
        lambda a: [np.linalg.cond(a[:3], 1)],
        lambda a: [np.linalg.solve(a[:3], normal(2, 3, 3))],
        lambda a: [np.linalg.solve(normal(2, 3, 3), a[0])],
        lambda a: [np.linalg.solve(a[:3], 1j * normal(3))],
    ],
)
def test_a_call_with_no_lazy_form_gives_numpys_result_for_a_small_matrix(call):
    for found, expected in zip(call(cm.asarray(normal(5, 3))), call(normal(5, 3)), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_tie_for_the_largest_entry_goes_to_the_first():
    vectors = cm.linalg.eigh([[2, 1], [1, 2]]).eigenvectors.compute()
    assert np.sign(vectors).tolist() == [[1, 1], [-1, 1]]


@pytest.mark.parametrize("order", [None, "fro", "nuc", 0, 1, -1, 2, -2, 3, np.inf, -np.inf])
@pytest.mark.parametrize("axis", [None, 0, -1, (1, 0)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_norm_is_numpys(order, axis, keepdims):
    a = (5 * normal(9, 4)).astype(int) * 2 + 1
    try:
        expected = np.linalg.norm(a, order, axis, keepdims)
    except ValueError:
        with pytest.raises(cm.CumulonError, match="no norm"):
            cm.linalg.norm(a, order, axis, keepdims)
        return
    assert_close(cm.linalg.norm(a, order, axis, keepdims).compute(tile=3), expected)


def test_a_tall_qr_is_shared_among_nodes_and_a_solve_stays_on_a_primary(monkeypatch):
    monkeypatch.setattr(tsqr, "BAND_ELEMENTS", 2**19)
    A = cm.random.normal(size=(100_000, 30), seed=0)
    Q, R = cm.linalg.qr(A)
    cluster, nodes = SimulatedCluster(1, 2), {}

    def send(command, send=cluster.send):
        for job in jobs_in(command):
            nodes.setdefault(getattr(job.bare, "name", ""), set()).add(command.node)
        send(command)

    cluster.send = send
    assert (Q - A @ cm.linalg.inv(R)).max().compute(cluster) < 1e-12
    assert nodes["qr_r"] == nodes["qr_q"] == {"p0", "t0", "t1"}
    assert nodes["inv"] == {"p0"}


@pytest.mark.parametrize("name", ["inv", "det", "eigh", "solve"])
def test_what_does_not_fit_a_primary_node_is_refused_before_any_work(name):
    operands = [cm.eye(50_000), cm.ones(50_000)][: 1 + (name == "solve")]
    result = getattr(cm.linalg, name)(*operands)
    cluster = SimulatedCluster(1, 2)
    message = rf"test_linalg.py:\d+: \w*{name} of a 50,000 x 50,000 matrix runs on one primary.*GiB"
    with pytest.raises(MemoryError, match=message):
        (result[0] if name == "eigh" else result).sum().compute(cluster)
    assert cluster.events == 0


@pytest.mark.parametrize(
    ("mistake", "built_in", "message"),
    [
        (lambda: cm.linalg.inv(cm.ones((3, 3))).compute(), np.linalg.LinAlgError, "Singular"),
        (lambda: cm.linalg.cholesky(-cm.eye(3)).compute(), np.linalg.LinAlgError, "positive def"),
        (
            lambda: cm.linalg.norm(cm.full((3, 2), np.inf), 2).compute(),
            np.linalg.LinAlgError,
            "SVD",
        ),
        (lambda: cm.linalg.inv(cm.ones((3, 2))), np.linalg.LinAlgError, "square"),
        (lambda: cm.linalg.qr(cm.ones(3)), np.linalg.LinAlgError, "needs a matrix"),
        (lambda: cm.linalg.solve(cm.eye(3), cm.ones(2)), ValueError, r"\(3, 3\).*\(2,\)"),
        (lambda: cm.linalg.svd(cm.ones((3, 2))), ValueError, "full_matrices=False"),
        (lambda: cm.linalg.qr(cm.ones((3, 2)), "complete"), ValueError, "mode"),
        (lambda: cm.linalg.solve(cm.eye(3), cm.ones(3), assume_a="x"), ValueError, "assume_a"),
        (lambda: cm.linalg.solve_triangular(cm.eye(3), cm.ones(3), 3), ValueError, "trans"),
        (lambda: cm.linalg.cho_solve(cm.eye(2), cm.ones(2)), ValueError, "a pair"),
        (lambda: cm.linalg.multi_dot([cm.eye(2)]), ValueError, "at least two"),
        (lambda: cm.linalg.pinv(cm.eye(2), 0.1, rtol=0.1), ValueError, "not both"),
        (lambda: cm.linalg.inv(cm.eye(3, dtype="f2")), TypeError, "float16"),
    ],
)
def test_a_mistake_names_the_users_line(mistake, built_in, message):
    with pytest.raises(built_in, match=rf"test_linalg.py:\d+: .*{message}") as caught:
        mistake()
    assert isinstance(caught.value, cm.CumulonError)
