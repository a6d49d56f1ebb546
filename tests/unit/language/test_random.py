import numpy as np
import pytest
from scipy import stats

import cumulon as cm
from cumulon.plans.operators.iterations import RandomInLoop
from cumulon.runtime.durable.manifest import RunIdentity
from tests.support.helpers import hand_plan, same_bits
from tests.support.simulated import SimulatedCluster
from tests.unit.language.test_graph_json import from_graph, graph_of, load


@pytest.mark.parametrize("draw", [cm.random.uniform, cm.random.normal])
def test_an_element_depends_only_on_seed_shape_and_position(draw):
    first = draw(size=(10, 6), seed=7).compute(tile=10)
    for tile in (1, 2, 3):
        assert same_bits(draw(size=(10, 6), seed=7).compute(tile=tile), first)
        assert same_bits(draw(size=(10, 6), seed=7).T.compute(tile=tile), first.T)
    program = cm.Program(R=draw(size=(10, 6), seed=7))
    assert same_bits(cm.run(program, SimulatedCluster(1, 2), tile=2, hit_at=0.5)["R"], first)
    assert not np.isin(draw(size=(10, 6), seed=8).compute(), first).any()


def test_without_a_seed_each_matrix_is_new_but_stays_itself():
    a, b = cm.random.normal(size=5), cm.random.normal(size=5)
    assert same_bits(a.compute(), a.compute())
    assert not np.isin(a.compute(), b.compute()).any()


def test_the_distributions_are_the_named_ones():
    normal = cm.random.normal(3, 2, (300, 300), seed=0).compute(tile=64)
    uniform = cm.random.uniform(-1, 4, (300, 300), seed=0).compute(tile=64)
    assert stats.kstest(normal.ravel(), stats.norm(3, 2).cdf).pvalue > 0.01
    assert stats.kstest(uniform.ravel(), stats.uniform(-1, 5).cdf).pvalue > 0.01
    assert abs(np.corrcoef(normal.ravel(), uniform.ravel())[0, 1]) < 0.02


def draws_of_nested_loops(seed=None):
    """Row 3 * i + j has the draws of outer iteration i, and of inner iteration j within it."""

    def outer(state):
        first = cm.random.uniform(size=4, seed=seed)

        def inner(rows):
            row = cm.concat([first, cm.random.normal(size=4, seed=seed)])
            return cm.concat([rows[1:], row[None]])

        return cm.iterate(inner, state, 3).state

    return cm.Program(draws=cm.iterate(outer, cm.zeros((6, 8)), 2).state)


def test_without_a_seed_each_iteration_of_its_own_loops_draws_anew():
    outer, inner = np.hsplit(cm.run(draws_of_nested_loops())["draws"], 2)
    assert (len(np.unique(outer)), len(np.unique(inner))) == (2 * 4, 6 * 4)
    assert (outer[:3] == outer[0]).all()
    seeded = cm.run(draws_of_nested_loops(seed=1))["draws"]
    assert (seeded == seeded[0]).all()


def test_those_draws_are_the_same_at_any_tile_after_a_hit_and_through_a_graph():
    program = draws_of_nested_loops()
    draws = cm.run(program)["draws"]
    assert same_bits(cm.run(program, SimulatedCluster(1, 2), tile=3, hit_at=0.6)["draws"], draws)
    assert same_bits(cm.run(from_graph(graph_of(program), load))["draws"], draws)


def test_those_draws_are_the_same_in_a_resumed_run(tmp_path, monkeypatch):
    program, drawn, draw = draws_of_nested_loops(), [], RandomInLoop.in_iteration
    plan = hand_plan(program, 8, lambda _: (1, 1, 1), [job.number for job in program.template.jobs])

    def fail_late(op, iterations):
        drawn.append(iterations)
        if iterations == (2, 2) and drawn.count(iterations) == 1:
            raise ValueError("stopped")
        return draw(op, iterations)

    monkeypatch.setattr(RandomInLoop, "in_iteration", fail_late)
    with pytest.raises(cm.CumulonError, match="stopped"):
        cm.run(program, SimulatedCluster(1, 2), plan=plan, workdir=tmp_path)
    before = len(drawn)
    resumed = cm.run(program, SimulatedCluster(1, 2), workdir=tmp_path, resume=True)
    assert min(drawn[before:]) > (1, 1)
    assert same_bits(resumed["draws"], cm.run(program)["draws"])


DRAWS = {
    "random": lambda rng: rng.random((5, 6)),
    "single": lambda rng: rng.random((5, 6), np.float32),
    "standard_normal": lambda rng: rng.standard_normal(30, np.float32),
    "normal": lambda rng: rng.normal(np.arange(6), 2, (5, 6)),
    "uniform": lambda rng: rng.uniform(-1, np.arange(30)),
    "integers": lambda rng: rng.integers(-(2**63), 2**62, (5, 6)),
    "bytes": lambda rng: rng.integers(255, size=30, dtype=np.uint8, endpoint=True),
    "permutation": lambda rng: rng.permutation(30),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_repeats_itself_but_no_call_and_no_iteration(name):
    def program(seed):
        rng = cm.random.default_rng(seed)
        first, second = DRAWS[name](rng), DRAWS[name](rng)
        third, fourth = cm.iterate(lambda s: (s[1], DRAWS[name](rng)), (first, first), 2).state
        return cm.Program(a=first, b=second, c=third, d=fourth)

    whole, other = cm.run(program(1)), cm.run(program(2))
    hit = cm.run(from_graph(graph_of(program(1)), load), SimulatedCluster(1, 2), tile=4, hit_at=0.5)
    like = DRAWS[name](np.random.default_rng(0))
    assert all(same_bits(hit[key], whole[key]) for key in "abcd")
    assert len({result[key].tobytes() for result in (whole, other) for key in "abcd"}) == 8
    assert (whole["d"].shape, whole["d"].dtype) == (like.shape, like.dtype)
    identities = (RunIdentity(p.template, [p.outputs["d"].node]) for p in map(program, (1, 1, 2)))
    one, same, another = (identity.program_hash() for identity in identities)
    assert one == same != another


def test_a_generators_distributions_are_the_named_ones():
    rng, size = cm.random.default_rng(0), 30_000
    for drawn, distribution in [
        (rng.random(size), stats.uniform()),
        (rng.random(size, np.float32), stats.uniform()),
        (rng.standard_normal(size), stats.norm()),
        (rng.normal(3, cm.full(size, 2)), stats.norm(3, 2)),
        (rng.uniform(-1, 4, size), stats.uniform(-1, 5)),
        # A remainder alone would make the first third of these twice as likely.
        (rng.integers(0, 3 * 2**62, size, np.uint64), stats.uniform(0, 3.0 * 2**62)),
    ]:
        assert stats.kstest(drawn.compute().astype(float), distribution.cdf).pvalue > 0.001
    values, counts = np.unique(rng.integers(-2, 5, size).compute(), return_counts=True)
    assert values.tolist() == [*range(-2, 5)]
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("length", [0, 1, 2, 4096, 4097, 10_000, 30_001])
def test_a_permutation_has_each_position_once_at_any_tile(length):
    order = cm.random.default_rng(3).permutation(length)
    assert (np.sort(whole := order.compute()) == np.arange(length)).all()
    assert same_bits(order.compute(tile=3000), whole)


def test_a_long_permutation_shows_no_pattern():
    order = cm.random.default_rng(0).permutation(90_001).compute()
    tenths = order * 10 // len(order)
    for first, second in [
        (np.sort(tenths), tenths),
        (tenths[1:], tenths[:-1]),
        (tenths[301:], tenths[:-301]),
        (order[1:] % 10, order[:-1] % 10),
    ]:
        assert (
            stats.chi2_contingency(stats.contingency.crosstab(first, second).count).pvalue > 0.001
        )


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        (lambda rng: rng.integers(3, 3), ValueError),
        (lambda rng: rng.integers(0, 300, dtype=np.uint8), ValueError),
        (lambda rng: rng.integers(5, dtype=float), ValueError),
        (lambda rng: rng.integers(2.5), TypeError),
        (lambda rng: rng.normal(0, -1), ValueError),
        (lambda rng: rng.normal(np.ones((2, 3)), 1, 3), ValueError),
        (lambda rng: rng.uniform(0, np.inf), ValueError),
        (lambda rng: rng.random(3, int), TypeError),
        (lambda rng: rng.permutation(2.5), TypeError),
        (lambda rng: rng.permutation(-1), ValueError),
        (lambda _: cm.random.default_rng(-1), ValueError),
        (lambda _: cm.random.default_rng("a"), TypeError),
    ],
)
def test_a_generator_refuses_bad_arguments_on_their_line(draw, error):
    with pytest.raises(error, match="test_random"):
        draw(cm.random.default_rng(0))


def test_choice_draws_with_or_without_replacement():
    rng, rows = cm.random.default_rng(0), np.arange(20).reshape(10, 2)
    distinct, repeated, one = cm.compute(
        rng.choice(rows, 10, replace=False), rng.choice(3, (20, 5)), rng.choice([7], replace=False)
    )
    assert sorted(distinct.tolist()) == rows.tolist() != distinct.tolist()
    assert (repeated.shape, set(repeated.flat), one.shape, one) == ((20, 5), {0, 1, 2}, (), 7)
    with pytest.raises(ValueError, match="at most 3"):
        rng.choice(3, 4, replace=False)
