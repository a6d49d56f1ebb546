"""Cholesky factors and triangular solves, whole and in panels, against SciPy."""

import json

import numpy as np
import pytest
import scipy.linalg
from scipy.sparse import csr_array

import cumulon as cm
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.language.program import compile_for
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize
from cumulon.runtime import host
from cumulon.runtime.preparation import choose_layout
from cumulon.tiles.grid import Tiling
from tests.support.helpers import assert_close, same_bits
from tests.support.marks import slow
from tests.support.simulator import Fault, Simulator
from tests.support.textbook.learning import gaussian_process

N = 17


class InPanels(cm.Program):
    """17 rows make panels of 2, 5, 5 and 5."""

    _thresholds = Thresholds(
        min_triangle_side=2, max_unpanelled_side=5, panel_width=5, oversized_expensive_bytes=0
    )


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def definite(side=N):
    return normal(side, side) @ normal(side, side).T + side * np.eye(side)


def only(triangle, lower):
    is_read = np.tri(len(triangle), dtype=bool)
    return np.where(is_read if lower else is_read.T, triangle, np.nan)


def in_panels(matrix, tile=None):
    return cm.run(InPanels(Y=matrix), tile=tile)["Y"]


def on_one_node(program):
    jobs = program.template.jobs
    return {(job.bare.name, job.gathers[0].operands[0].shape) for job in jobs if job.on_primary}


@pytest.mark.parametrize(
    ("side", "tile"), [(N, 3), (N, None), slow(6, 1), slow(20, 7), slow(170, 4)]
)
@pytest.mark.parametrize("lower", [False, True])
def test_a_factor_in_panels_is_scipys_and_reads_one_triangle(side, tile, lower):
    a = definite(side)
    factor = cm.linalg.cholesky(only(a, lower), upper=not lower)
    result = cm.run(InPanels(L=factor, d=cm.diag(factor), twice=2 * factor), tile=tile)
    assert_close(result["L"], expected := scipy.linalg.cholesky(a, lower))
    assert same_bits(result["d"], result["L"].diagonal().copy())
    assert_close(result["twice"], 2 * expected)


@pytest.mark.parametrize("program", [cm.Program, InPanels])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(("trans", "unit", "right"), [(0, False, ()), ("T", True, (7,))])
def test_solve_triangular_is_scipys(program, lower, trans, unit, right):
    a, b = definite() / N, normal(N, *right)
    given = only(a + np.diag(np.full(N, np.nan if unit else 0)), lower)
    found = cm.linalg.solve_triangular(given, b, trans, lower, unit)
    expected = scipy.linalg.solve_triangular(a, b, trans, lower, unit)
    assert_close(cm.run(program(x=found), tile=3)["x"], expected)


@pytest.mark.parametrize("program", [cm.Program, InPanels])
@pytest.mark.parametrize("wrap", [np.float32, np.int64, csr_array])
def test_other_kinds_of_operand_give_numpys_dtypes(program, wrap):
    a, b = np.rint(definite()), np.rint(4 * normal(N, 2))
    A, B, dtype = cm.asarray(wrap(a)), cm.asarray(wrap(b)), "f4" if wrap is np.float32 else "f8"
    outputs = {
        "L": (cm.linalg.cholesky(A), np.linalg.cholesky(a)),
        "x": (cm.linalg.solve_triangular(A, B), scipy.linalg.solve_triangular(a, b)),
        "y": (cm.linalg.solve(A, B, assume_a="pos"), np.linalg.solve(a, b)),
    }
    result = cm.run(program(**{name: pair[0] for name, pair in outputs.items()}), tile=6)
    for name, (_, expected) in outputs.items():
        assert result[name].dtype == dtype
        np.testing.assert_allclose(result[name], expected, 1e-5, 1e-7)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("kind", ["pos", "sym", "lower triangular", "upper triangular"])
def test_solve_reads_only_the_triangle_that_scipy_would(kind, lower):
    a, b = definite(), normal(N)
    read = lower if "tri" not in kind else "lower" in kind
    full = a if "tri" not in kind else np.nan_to_num(only(a, read))
    found = cm.linalg.solve(only(a, read), b, lower=lower, assume_a=kind)
    assert_close(in_panels(found), np.linalg.solve(full, b))


SOLVERS = {
    "triangular": lambda lib, a, b, **options: lib.solve_triangular(a, b, **options),
    "factor": lambda lib, a, b, **options: lib.cho_solve((a, False), b, **options),
    "pos": lambda lib, a, b, **options: lib.solve(a, b, assume_a="pos", **options),
    "gen": lambda lib, a, b, **options: lib.solve(a, b, assume_a="gen", **options),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize(("at", "value"), [((3, 3), np.inf), ((2, 9), np.nan), ((5, N), np.inf)])
def test_a_solver_refuses_nan_and_infinity_as_scipys_does(name, at, value):
    system = np.column_stack([definite(), normal(N)])
    system[at] = value
    with pytest.raises(ValueError, match="infs or NaNs"):
        SOLVERS[name](scipy.linalg, system[:, :N], system[:, N])
    with pytest.raises(ValueError, match=r"test_triangular.py:\d+: .*check_finite=False"):
        in_panels(SOLVERS[name](cm.linalg, system[:, :N], system[:, N]))


def test_without_the_check_nan_spreads_as_in_scipy():
    a, b = definite(), np.where(np.arange(N) == 5, np.nan, 1)
    found = in_panels(cm.linalg.solve_triangular(a, b, check_finite=False))
    np.testing.assert_allclose(found, scipy.linalg.solve_triangular(a, b, check_finite=False))
    assert np.isnan(np.linalg.solve(cm.asarray(a), b).compute()).all()


@pytest.mark.parametrize("shape", [(0,), (0, 2), (N, 0), (1,)])
def test_an_empty_or_single_system(shape):
    a, b = 4 * np.eye(shape[0]), np.ones(shape)
    assert_close(in_panels(cm.linalg.cho_solve(cm.linalg.cho_factor(a), b)), b / 4)


@pytest.mark.parametrize("triangle", [np.linalg.cholesky, np.tril, np.triu, lambda a: np.tril(a).T])
def test_plain_numpy_on_a_triangular_matrix_needs_no_general_factorisation(triangle):
    def outputs(a):
        T = triangle(a)
        sign, size = np.linalg.slogdet(T)
        return {"x": np.linalg.solve(T.T, normal(N)), "Y": np.linalg.inv(T), "d": sign * size}

    a = definite() * (1 if triangle is np.linalg.cholesky else -1)
    program = InPanels(**outputs(cm.asarray(a)))
    assert {name for name, _ in on_one_node(program)} <= {"cholesky", "log_product"}
    result = cm.run(program)
    for name, expected in outputs(a).items():
        assert_close(result[name], expected)


def test_a_matrix_that_only_looks_triangular_is_solved_whole():
    a, places = cm.asarray(definite()), cm.arange(N)
    for matrix in (np.tril(a, 1), cm.where(places != places[:, None], a, 0), np.tril(a) + 1):
        assert_close(in_panels(cm.linalg.inv(matrix)), np.linalg.inv(matrix.compute()))


def test_a_determinant_comes_from_the_programs_factor_only_if_the_matrix_is_symmetric():
    def program(a):
        K = cm.asarray(a)
        return InPanels(d=np.linalg.slogdet(K)[1], L=np.linalg.cholesky(K, upper=True))

    assert ("slogdet", (N, N)) not in on_one_node(program(definite()))
    assert_close(cm.run(program(definite()))["d"], np.linalg.slogdet(definite())[1])
    with pytest.raises(ValueError, match=r"test_triangular.py:\d+: .*not symmetric"):
        cm.run(program(np.triu(definite())))


def test_a_gaussian_process_runs_in_panels():
    arrays = normal(N, 2), normal(N), normal(3, 2)
    program = InPanels(**dict(zip("mvl", gaussian_process(*map(cm.asarray, arrays)), strict=True)))
    assert all(shape != (N, N) for _, shape in on_one_node(program))
    result = cm.run(program, tile=4)
    for name, expected in zip("mvl", gaussian_process(*arrays), strict=True):
        assert_close(result[name], expected)


def test_a_factor_is_made_once_for_the_solves_of_a_loop():
    factor = cm.linalg.cho_factor(definite())
    x, *_ = cm.iterate(lambda x: N * cm.linalg.cho_solve(factor, x), cm.ones(N), max_iter=3)
    assert all(job.runs == 1 for job in InPanels(x=x).template.jobs if job.on_primary)
    assert_close(in_panels(x), np.linalg.matrix_power(definite() / N, -3).sum(axis=1))


@pytest.mark.parametrize("event", [60, *map(slow, range(1, 110, 7))])
def test_partial_sums_and_a_hit_change_no_bit(event, long_jobs):
    L = cm.linalg.cholesky(a := definite())
    program = InPanels(L=L, X=cm.linalg.cho_solve((L, True), b := normal(N, 4)))
    template = program.template
    tiling = Tiling.fixed(template.lengths, 2)
    splits = tuple(
        Split(*(job.fixed_split or (min(count, 2) for count in job.tile_counts(tiling))))
        for job in template.jobs
    )
    assert any(split.inner > 1 for split in splits)
    plan = Plan.of(Layout(template, tiling, splits), "any", (1, 2), None, {})
    calm = cm.run(program, Simulator(1, 2), plan=plan)
    hit = cm.run(program, Simulator(1, 2, faults={event: [Fault("kill", "t0")]}), plan=plan)
    assert hit.stats["hits"] == 1
    assert same_bits(hit["L"], calm["L"]) and same_bits(hit["X"], calm["X"])
    assert_close(hit["X"], np.linalg.solve(a, b))


@pytest.mark.parametrize("row", [0, 9, 16])
def test_a_fault_in_any_panel_names_the_users_line(row):
    a = definite()
    a[row, row] = 0
    with pytest.raises(np.linalg.LinAlgError, match=r"test_triangular.py:\d+: .*positive definite"):
        in_panels(cm.linalg.cholesky(a))
    with pytest.raises(np.linalg.LinAlgError, match=r"test_triangular.py:\d+: Singular"):
        in_panels(cm.linalg.solve_triangular(a, np.ones(N)))


def test_a_solve_travels_as_a_graph_that_must_be_well_formed():
    graph = to_graph(cm.Program(x=cm.linalg.solve(definite(), np.ones((N, 2)), assume_a="pos")))
    sent = from_graph(json.loads(json.dumps(graph)), None)
    assert_close(cm.run(sent)["x"], np.linalg.solve(definite(), np.ones((N, 2))))
    for name in ("Cholesky", "Substitute"):
        damaged = json.loads(json.dumps(graph))
        next(node for node in damaged["nodes"] if node["op"] == name)["shape"][1] += 1
        with pytest.raises(ValueError, match=f"malformed at node .*{name}"):
            from_graph(damaged, None)


def test_a_graph_cannot_ask_for_endless_panels():
    x, triangle = cm.ones(6000), np.tril(cm.ones((6000, 6000)))
    for _ in range(101):
        x = np.linalg.solve(triangle, x)
    with pytest.raises(MemoryError, match="over 100 large"):
        from_graph(to_graph(cm.Program(x=x)), None)


def test_a_large_factor_takes_its_flops_and_stores_neither_its_operand_nor_zeros():
    n = 50_001
    K = cm.placeholder((n, n)) + 0.1 * cm.eye(n)
    template = cm.Program(x=cm.linalg.solve(K, cm.placeholder(n), assume_a="pos")).template
    assert template.flops == pytest.approx(n**3 / 3, rel=0.002)
    assert max(matrix.nbytes for matrix in template.matrices[2:]) < 8 * n * n / 30
    for cuts in (tiling.cuts for tiling in candidate_tilings(template, 8)):
        # Counted from the end, the tiles below a panel are those of the whole matrix.
        assert {n - 10 * 1563 + at for at in cuts[10 * 1563]} <= set(cuts[n])


def test_a_plan_of_version_1_keeps_its_factor_on_one_node():
    def program(kind):
        L = cm.linalg.cholesky(definite())
        return kind(x=cm.linalg.solve(L, np.ones(N)))

    assert len(program(InPanels).template.jobs) > 10
    as_planned = program(InPanels).compile(as_version_1=True)
    assert as_planned.structure == program(cm.Program).template.structure


def layout_on_nodes_of(memory, program):
    size = ClusterSize(1, 1)
    return choose_layout(
        program.template, host.node_machine(size, 1, memory), size, None, None
    ).layout


@pytest.mark.parametrize(
    "side", [1537, 2500, 5120, *map(slow, [1536, 2200, 3072, 3073, 4608, 5121])]
)
def test_every_size_fits_small_nodes_and_only_they_take_panels_early(side):
    K, y = cm.placeholder((side, side)), cm.placeholder((side, 100))
    program = cm.Program(L=(L := cm.linalg.cholesky(K)), x=cm.linalg.solve(L, y))
    squares = on_one_node(layout_on_nodes_of("512MiB", program))
    assert 0 < max(shape[0] for _, shape in squares) <= 2200
    is_whole = on_one_node(layout_on_nodes_of("4GiB", program)) == {("cholesky", (side, side))}
    assert is_whole == (side <= 5120)


@pytest.mark.slow
def test_a_factor_too_large_for_one_node_is_run_persisted_and_planned_in_panels(tmp_path):
    K = (A := normal(2600, 2600)) + A.T + 300 * np.eye(2600)
    L, expected = cm.linalg.cholesky(K), scipy.linalg.cholesky(K, lower=True)
    program = cm.Program(L=L)
    with cm.LocalCluster(1, 1, memory_limit="512MiB") as cluster:
        result = cm.run(program, cluster, workdir=tmp_path)
        assert result.stats["jobs"] > len(program.template.jobs)
        assert_close(result["L"], expected)
        assert_close(L.persist(cluster).compute(), expected)
    # A work directory keeps such a plan, to resume by.
    layout = layout_on_nodes_of("512MiB", program)
    template, plan = compile_for(program, Plan.of(layout, "any", (1, 1), None, {}))
    assert plan and template.structure == layout.template.structure
