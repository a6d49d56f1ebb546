"""Estimates of sparse results, against SciPy's true counts."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import cumulon as cm
from cumulon.plans.ir.sketches import Counts
from cumulon.plans.lowering.estimates import estimated_density
from tests.support.helpers import assert_close, hand_plan
from tests.support.sparse_matrices import full_row_matrix, zipf_matrix

N = 2000


def zipf(n=N, entries=8000, exponent=1.0):
    return zipf_matrix(n, entries, exponent)


def full_row(n=N):
    return full_row_matrix(n)


DATA = {
    "zipf": zipf,
    "uniform": lambda: sp.random_array((N, N), density=0.002, rng=0, format="csr"),
    "full row": full_row,
    "full column": lambda: full_row().T.tocsr(),
}
PROGRAMS = {
    "gram": lambda S: S.T @ S,
    "outer": lambda S: S @ S.T,
    "square": lambda S: S @ S,
    "element-wise": lambda S: (2 * abs(S)).T @ (S * np.arange(1.0, N + 1)),
    "slice": lambda S: S[: N // 2].T @ S[: N // 2],
    "repeated rows": lambda S: S[[0, 1] * 50],
    "chain": lambda S: (S.T @ S)[::40] @ S.T,
}


def ratio(lazy, true):
    return max(estimated_density(lazy.node) * lazy.size, 1) / max(true.nnz, 1)


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_estimates_follow_scipys_counts(data):
    S = sp.csr_array(data())
    ratios = {name: ratio(f(cm.asarray(S)), f(S)) for name, f in PROGRAMS.items()}
    assert all(0.7 < each < 2.5 for each in ratios.values()), ratios


@pytest.mark.parametrize("name", ["gram", "outer", "square", "element-wise"])
def test_a_sample_sees_that_rows_share_their_columns(name):
    corner = sp.csr_array(sp.block_diag([np.ones((90, 90)), sp.eye_array(N - 90)]))
    band = sp.diags_array(np.ones(21), offsets=range(-10, 11), shape=(N, N), format="csr")
    for S in (corner, band):
        assert 0.6 < ratio(PROGRAMS[name](cm.asarray(S)), PROGRAMS[name](S)) < 1.6


def test_a_stack_keeps_the_counts_of_its_parts():
    stacked, S = (
        cm.concat([cm.asarray(zipf()), cm.asarray(full_row())]),
        sp.vstack([zipf(), full_row()]),
    )
    assert ratio(stacked.T @ stacked, S.T @ S) == pytest.approx(1, rel=0.1)


def test_explain_and_repr_show_the_estimate():
    S = cm.asarray(zipf())
    (job,) = (program := cm.Program(G=S.T @ S)).template.jobs
    assert job.finish.density * N * N == pytest.approx((zipf().T @ zipf()).nnz, rel=0.15)
    assert f"density {job.finish.density:.2g}" in " ".join(cm.explain(program).split())
    assert f"density={job.finish.density:.3g}" in repr(S.T @ S)


def test_a_long_axis_is_sampled():
    S = zipf(200_000, 60_000, 0.7)
    lazy = cm.asarray(S)
    assert ratio(lazy.T @ lazy, S.T @ S) == pytest.approx(1, rel=0.15)


def test_a_hundred_million_rows_are_counted_by_their_entries():
    places = np.full(1000, 10**8 - 1), np.arange(1000) * 10**5
    S = cm.asarray(sp.coo_array((np.ones(1000), places), (10**8, 10**8)))
    tracemalloc.start()
    density, peak_bytes = estimated_density((S.T @ S).node), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert density * 1e16 == pytest.approx(1e6, rel=0.01)
    assert peak_bytes < 2**22


@pytest.mark.parametrize(
    "lines", [range(3, 17), range(1, 20, 3), range(18, -1, -4), range(19, 2, -1)]
)
def test_a_range_takes_the_counts_of_its_lines(lines):
    counts = Counts(np.array([0, 2, 7, 8, 14, 20]), np.array([1.0, 0, 5, 2, 3]))
    assert np.array_equal(counts.taken(lines).at(np.arange(len(lines))), counts.at(np.array(lines)))


@pytest.mark.parametrize(
    ("name", "format"), [("Wiki-Vote.txt", "edges"), ("reuters.mtx", None), ("cryg2500.mtx", None)]
)
@pytest.mark.filterwarnings("ignore:.*gaps")
def test_estimates_for_real_matrices(shared, name, format):
    lazy = cm.load(shared / "matrices" / name, format)
    S = lazy.node.op.source.array.astype(bool)
    assert 0.9 < ratio(lazy.T @ lazy, S.T @ S) < 1.2


@pytest.mark.parametrize("density", [1 / 300, 0.3])
def test_a_plan_made_on_a_placeholder_matches_skewed_data(density):
    def program(S):
        return cm.Program(Y=cm.sqrt(S.T @ S) @ S.T)

    planned = hand_plan(program(cm.placeholder((300, 300), density)), 100, lambda _: (2, 1, 1))
    S = full_row(300)
    result = cm.run(program(cm.asarray(S)), plan=replace(planned, transient=0))
    assert_close(result["Y"].toarray(), ((S.T @ S).sqrt() @ S.T).toarray())
