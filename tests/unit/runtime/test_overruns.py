"""Loops that go on beyond their expected iterations, and what a deadline then promises."""

import warnings
from collections import Counter

import pytest

import cumulon as cm
from cumulon.plans.lowering.template import LoopBlock
from cumulon.plans.physical.overruns import expected_iterations, runs_to_come, with_iterations
from cumulon.plans.physical.run_history import RunHistory
from cumulon.runtime.scheduler.batches.batcher import Batcher
from tests.support.helpers import assert_pinned_keys, hand_plan, same_bits
from tests.support.rented_simulator import RentedSimulator
from tests.unit.runtime.test_replanning import BELIEVED

X = cm.random.normal(size=(32, 32), seed=0)


def looping(needed, expected_iter, max_iter=10_000, **options):
    (Y, _), *_ = cm.iterate(
        lambda state: (cm.tanh(state[0] @ X), state[1] + 1),
        (X, 0),
        max_iter,
        lambda _, new: new[1] >= needed,
        expected_iter,
        **options,
    )
    return cm.Program(Y=Y)


def nested(outer, inner):
    def step(Y):
        return cm.iterate(lambda Z: cm.tanh(Z @ Y), Y @ X, 99, expected_iter=inner).state @ X

    return cm.Program(Y=cm.iterate(step, X @ X, 99, expected_iter=outer).state @ X)


def advice_for(program, deadline):
    options = {"simulations": 100, "max_transient": 4, "primary": 0, "model_error": 0}
    return cm.optimize(program, machine=BELIEVED, tile=8, deadline=deadline, **options)


def test_the_runs_to_come_are_those_that_then_come_in_nested_loops():
    template = nested(3, 2).template
    history, begun, foretold = RunHistory(template), Counter(), []
    while True:
        foretold.append([runs + begun[n] for n, runs in enumerate(runs_to_come(history), 1)])
        if (step := history.advance()) is None:
            break
        if isinstance(step, LoopBlock):
            history.decide(history.iterations[-1] == step.expected_iter)
        else:
            begun[step.job.number] += 1
    assert set(begun.values()) == {1, 3, 6}
    assert foretold == [[begun[job.number] for job in template.jobs]] * len(foretold)


def test_a_loop_that_outlasts_its_estimate_counts_half_as_much_again_up_to_its_limit():
    history, seen = RunHistory(looping(99, 4, max_iter=11).template), []
    while (step := history.advance()) is not None:
        if isinstance(step, LoopBlock):
            seen.append((*expected_iterations(history), max(runs_to_come(history))))
            history.decide(False)
    counts = [4, 4, 4, 4, 6, 6, 9, 9, 9, 11, 11]
    assert seen == [(count, count - done) for done, count in enumerate(counts, 1)]


def test_a_layout_with_more_iterations_is_priced_as_if_they_had_been_expected():
    program, told = nested(3, 2), nested(5, 7).template
    layout = hand_plan(program, 16, lambda _: (1, 1, 1)).layout(program.template)
    longer = with_iterations(layout, [5, 7]).template
    assert longer.job_runs.tolist() == told.job_runs.tolist()
    assert [m.runs for m in longer.matrices] == [m.runs for m in told.matrices]


def test_a_deadline_allows_for_deadline_iter_and_the_assumptions_say_so():
    with pytest.raises(ValueError, match="if every loop goes on to its max_iter"):
        advice_for(looping(4, 4), "1h")
    with pytest.raises(ValueError, match="if every loop goes on to its deadline_iter"):
        advice_for(looping(4, 4, deadline_iter=5000), "1h")
    (line,) = (
        a for a in advice_for(looping(4, 4, deadline_iter=6), "1h").assumptions if "loop" in a
    )
    assert "test_overruns.py" in line and "ends within 6 iterations" in line


@pytest.mark.parametrize("count", [3, 11, 4.5])
def test_deadline_iter_lies_between_the_expected_iterations_and_the_limit(count):
    with pytest.raises((TypeError, ValueError), match="deadline_iter"):
        looping(4, 4, max_iter=10, deadline_iter=count)


@pytest.mark.parametrize("has_more_spot", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_rented_run_plans_again_as_its_loop_goes_on_and_keeps_the_deadline(
    has_more_spot, monkeypatch
):
    program = looping(13, 4, deadline_iter=6)
    plan = advice_for(program, "1.5h").plan
    cluster = RentedSimulator(monkeypatch, plan, 1)
    # The simulator's batches take no time.
    monkeypatch.setattr(Batcher, "find", lambda *_: None)
    if not has_more_spot:
        offer = cluster.spot_offer
        cluster.spot_offer = lambda _: offer(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = cluster.run_plan(program, plan)
    records = result.stats["replans"]
    assert_pinned_keys("run, replan", records[0])
    assert [record["expected_iter"] for record in records] == [[6], [9], [14]]
    assert "has outlasted 4 iterations and now counts as 6" in str(caught[0].message)
    # On the nodes of the plan, it would have been late.
    assert cluster.hours < 1.5 < 13 / 4 * plan.forecast.hours
    assert same_bits(result["Y"], cm.run(program, plan=plan, store="nodes")["Y"])
