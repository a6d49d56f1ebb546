"""Pricing `cm.iterate`, small reductions and sparse matrices."""

import json

import numpy as np
import pytest

import cumulon as cm
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.simulation.outcomes import OneBidSimulator
from tests.support.plain_search import PlainCell
from tests.unit.optimizer import support

OPTIONS = {"machine": "c1.medium", "market": "ec2-2014", "primary": 2, "simulations": 1000}
W = cm.placeholder((4096, 4096))


def step(X):
    return cm.tanh(X @ W)


def looped(max_iter, **options):
    return cm.Program(
        X=cm.iterate(step, cm.placeholder((100_000, 4096)), max_iter, **options).state
    )


def workload_of(program, transient=8):
    return support.workload_of(program, 2, transient)


@pytest.mark.parametrize("count", [1, 5, 300])
def test_a_loop_takes_as_long_as_its_unrolled_iterations(count):
    X = cm.placeholder((100_000, 4096))
    for _ in range(count):
        X = step(X)
    unrolled, loop = workload_of(cm.Program(X=X)), workload_of(looped(count))
    assert loop.unsynced_hours == pytest.approx(unrolled.unsynced_hours, rel=1e-3)
    assert loop.alone_hours.sum() == pytest.approx(unrolled.alone_hours.sum())


@pytest.mark.parametrize("every", [None, 1, 4])
def test_a_shortened_loop_costs_what_its_unrolled_iterations_do(every):
    X = cm.placeholder((100_000, 4096))
    for _ in range(320):
        X = step(X)
    unrolled, loop = workload_of(cm.Program(X=X)), workload_of(looped(320))
    assert len(loop.full_hours) == 64
    evaluator, _ = support.evaluator_for(unrolled, [0.5], 0, support.FlatMarket(0.02, 0.1))
    simulator = OneBidSimulator(evaluator.traces)
    in_loop = (Sync(1, every),) if every else ()
    one_by_one = tuple(map(Sync, range(every, 321, every))) if every else ()
    expected, found = simulator.play(unrolled, 0.5, one_by_one), simulator.play(loop, 0.5, in_loop)
    assert 0.3 < found.was_hit.mean() < 0.9
    np.testing.assert_allclose(found.cost, expected.cost, rtol=0.015)


def test_a_loop_is_priced_from_expected_iter_and_says_so():
    def until(old, new):
        return abs(new - old).max() < 1e-6

    few, all_of_them = (
        cm.optimize(looped(40, until=until, expected_iter=n), **OPTIONS, max_transient=2)
        for n in (10, None)
    )
    assert all_of_them.baseline.cost == pytest.approx(4 * few.baseline.cost)
    assert "priced at 10 iterations, its expected_iter. It may take up to 40" in str(few.warnings)
    assert "priced at 40 iterations, its max_iter" in str(all_of_them.warnings)
    assert "counted as 10 iterations" in " ".join(cm.explain(looped(40, expected_iter=10)).split())


@pytest.mark.usefixtures("blank_charts")
@pytest.mark.slow
def test_a_sync_in_a_long_loop_comes_every_few_iterations_and_is_saved(tmp_path):
    advice = cm.optimize(looped(60), **OPTIONS | {"simulations": 300}, max_transient=8)
    assert advice.syncs == [1]
    assert f"job 1 (every {advice.sync_every[1]} iterations)" in " ".join(repr(advice).split())
    advice.save(tmp_path)
    assert cm.Plan.load(tmp_path / "plan.json") == advice.plan
    assert "The loop at test_loops.py" in (tmp_path / "report.html").read_text()
    assert json.dumps(advice.to_dict())


@pytest.mark.parametrize("syncs", [(), (1,), (1, 4)])
def test_the_curves_agree_with_the_plain_oracle_on_a_loop_with_reductions_and_a_solve(syncs):
    def newton_like(X):
        Y = step(X)
        return Y - Y[:, :50] @ cm.linalg.solve(Y[:, :50].T @ Y[:, :50], Y[:50]) / Y.max()

    loop = cm.iterate(newton_like, cm.placeholder((100_000, 4096)), 4)
    workload = workload_of(cm.Program(X=loop.state))
    assert 0 < workload.always_synced.sum() < len(workload.always_synced)
    evaluator, paths = support.evaluator_for(workload, [0.1], 0, count=300)
    outcomes = OneBidSimulator(evaluator.traces).play(workload, 0.1, tuple(map(Sync, syncs)))
    assert outcomes.was_hit.any()
    plain = PlainCell(workload, paths, 0.145, 0.1).costs(set(syncs))
    np.testing.assert_allclose(outcomes.cost, plain, rtol=1e-9)


def test_a_sparse_product_is_priced_by_its_entries():
    def hours(density):
        V, H = cm.placeholder((2_000_000, 100_000), density), cm.placeholder((100_000, 100))
        return workload_of(cm.Program(Y=V @ H), transient=0).unsynced_hours

    assert hours(0.001) < hours(0.01) / 3 < hours(1) / 30
