import numpy as np
import pytest
from scipy import stats

import cumulon as cm
from cumulon.plans.operators.loops import RandomInLoop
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
    program, drawn, draw = draws_of_nested_loops(), [], RandomInLoop.drawn
    plan = hand_plan(program, 8, lambda _: (1, 1, 1), [job.number for job in program.template.jobs])

    def fail_late(op, iterations):
        drawn.append(iterations)
        if iterations == (2, 2) and drawn.count(iterations) == 1:
            raise ValueError("stopped")
        return draw(op, iterations)

    monkeypatch.setattr(RandomInLoop, "drawn", fail_late)
    with pytest.raises(cm.CumulonError, match="stopped"):
        cm.run(program, SimulatedCluster(1, 2), plan=plan, workdir=tmp_path)
    before = len(drawn)
    resumed = cm.run(program, SimulatedCluster(1, 2), workdir=tmp_path, resume=True)
    assert min(drawn[before:]) > (1, 1)
    assert same_bits(resumed["draws"], cm.run(program)["draws"])
