"""Programs in plain NumPy, on lazy inputs."""

import numpy as np
import pytest

import cumulon as cm
from tests.support.textbook import analysis, iterations, learning

rng = np.random.default_rng(0)
X, y, labels = rng.normal(size=(32, 5)), rng.normal(size=32), rng.integers(3, size=32)
RATINGS = rng.integers(1, 6, (9, 12)) * (rng.random((9, 12)) < 0.4) * 1.0
EDGES = rng.random((10, 10)) * (rng.random((10, 10)) < 0.12)
GENES = np.where(rng.random((32, 9)) < 0.1, np.nan, rng.integers(3, size=(32, 9)))
LAZY = {
    learning.alternating_least_squares: [RATINGS],
    learning.two_layer_network: [X, y],
    learning.gaussian_process: [X, y, X[:7] + 0.5],
    learning.nearest_neighbours: [X, y],
    analysis.genome_wide_regression: [GENES, y, X[:, :2]],
    analysis.principal_components: [X],
    analysis.robust_correlations: [X],
    analysis.tf_idf: [RATINGS],
    iterations.all_shortest_paths: [EDGES],
    iterations.heat_equation: [X],
}
NEED_VALUES = {
    learning.weighted_least_squares_by_user: ([RATINGS[:4, :5]], "cm.asarray"),
    learning.softmax_in_mini_batches: ([X, labels], "cm.asarray"),
    learning.naive_bayes: ([X, labels], "numpy.unique.*cm.map_blocks"),
    analysis.near_duplicates: ([np.vstack([X, X[:3] + 0.01])], "cm.sparse"),
    analysis.low_pass_filter: ([X.T], "numpy.fft.rfft.*cm.map_blocks"),
    iterations.connected_components: ([EDGES], "cm.iterate"),
    iterations.page_rank: ([EDGES], "cm.iterate"),
    iterations.conjugate_gradients: ([X, y], "cm.iterate"),
}
INPUTS = LAZY | {program: inputs for program, (inputs, _) in NEED_VALUES.items()}


def placeholders(arrays):
    return [cm.placeholder(array.shape, dtype=array.dtype) for array in arrays]


def name_of(program):
    return program.__name__


@pytest.mark.parametrize("program", INPUTS, ids=name_of)
def test_a_program_runs_unchanged(program):
    with np.errstate(invalid="ignore"):
        expected = program(*INPUTS[program])
    found = cm.compute(*program(*map(cm.asarray, INPUTS[program])), tile=7)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-7, 1e-9, strict=True)


@pytest.mark.parametrize("program", LAZY, ids=name_of)
def test_a_program_builds_without_data(program):
    first, second, *_ = program(*placeholders(LAZY[program]))
    assert cm.Program(first=first, second=second).template.flops > 0


@pytest.mark.parametrize("program", NEED_VALUES, ids=name_of)
def test_a_program_that_needs_values_is_told_the_lazy_way(program):
    inputs, advice = NEED_VALUES[program]
    file = program.__module__.rpartition(".")[2]
    with pytest.raises(cm.CumulonError, match=rf"{file}.py:\d+: .*{advice}"):
        program(*placeholders(inputs))


def test_a_program_with_three_dimensions_is_told_the_way_to_write_it():
    with pytest.raises(cm.CumulonError, match=r"learning.py:\d+: .*@.*map_blocks"):
        learning.k_means_by_broadcasting(cm.asarray(X))


def test_planning_computes_no_condition_but_running_does(cli, tmp_path):
    (tmp_path / "p.py").write_text(
        "import cumulon as cm\nx = cm.ones(3)\nwhile x.sum() < 20:\n    x = 2 * x\n"
        "program = cm.Program(x=x)\n"
    )
    for command in ("plan", "explain"):
        done = cli(command, "p.py")
        assert done.status == 2 and "p.py:3" in done.err and "cm.iterate" in done.err
    assert cli("run", "p.py", "--out", "out").status == 0
    assert np.load("out/x.npy").tolist() == [8, 8, 8]


def test_a_sparse_input_stays_sparse_through_a_guarded_division():
    unit, _ = analysis.tf_idf(cm.placeholder((10**6, 10**5), density=1e-4))
    assert max(matrix.nbytes for matrix in cm.Program(unit=unit).template.matrices) < 10**9
