import cProfile
import dataclasses
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from tests.support.helpers import assert_close, hand_plan, same_bits
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster

A = np.random.default_rng(0).random((12, 12))


def normalised(x):
    y = A @ x
    return y / np.sqrt((y * y).sum())


def settled(old, new):
    return abs(new - old).max() < 1e-9


def test_the_step_is_traced_once_and_the_loop_stops_where_numpy_does():
    calls = []
    loop = cm.iterate(lambda x: calls.append(x) or normalised(x), cm.ones(12), 100, settled)
    x, count = np.ones(12), 1
    while not settled(x, x := normalised(x)):
        count += 1
    with warnings.catch_warnings(action="error"):
        state, n_iter, converged = cm.compute(*loop, tile=5)
    assert (len(calls), n_iter, converged) == (1, count, True)
    assert_close(state, x)


def test_stopping_at_the_limit_warns_only_if_there_is_a_criterion():
    with pytest.warns(RuntimeWarning, match=r"test_loops.py:\d+: .* not converge"):
        assert cm.compute(*cm.iterate(normalised, cm.ones(12), 2, settled)[1:]) == (2, False)
    with warnings.catch_warnings(action="error"):
        assert cm.compute(*cm.iterate(lambda x: 2 * x, 1, max_iter=10)) == (1024, 10, False)
        assert cm.compute(*cm.iterate(lambda x: 2 * x, 1, 0)) == (1, 0, False)
        assert cm.compute(*cm.iterate(lambda x: 2 * x, 1, 3, lambda _, x: x == 8)) == (8, 3, True)


def test_a_state_may_swap_keep_repeat_or_ignore_its_parts():
    three = cm.asarray(3)

    def step(state):
        a, b, kept, _, _ = state
        return b, a + b, kept, three, a + b

    state, _, _ = cm.iterate(step, (0, 1, 7, 0, 0), 10)
    assert cm.compute(*state) == (55, 89, 7, 3, 89)
    assert cm.compute(*cm.iterate(lambda s: s[::-1], (1, 2), 3).state) == (2, 1)


def test_loops_nest_and_follow_one_another():
    def collatz_steps(n):
        step = lambda n: cm.where(n % 2 == 0, n // 2, 3 * n + 1)  # noqa: E731
        return cm.iterate(step, n, 200, lambda _, n: n == 1).n_iter

    (_, total), _, _ = cm.iterate(lambda s: (s[0] + 1, s[1] + collatz_steps(s[0])), (2, 0), 6)
    doubled = cm.iterate(lambda x: x + total, total, 1).state
    assert doubled.compute() == 2 * (1 + 7 + 2 + 5 + 8 + 16)


def test_invariants_run_once_before_the_loop():
    X = cm.placeholder((100, 100))
    loop = cm.iterate(lambda w: cm.tanh(cm.exp(X) @ w) + cm.linalg.norm(X), cm.ones(100), 50)
    template = cm.Program(w=loop.state).template
    assert [job.runs for job in template.jobs].count(50) == 1
    assert template.flops == pytest.approx(3 * 100**2 + 50 * 2 * 100**2, rel=0.02)


def test_a_sparse_state_stays_sparse_unless_the_step_fills_it():
    S = scipy.sparse.eye_array(40, k=1, format="csr")
    shift = cm.asarray(S)
    sparse, dense = cm.iterate(lambda s: (s[0] @ shift, s[1] + 1), (shift, shift), 3).state
    assert_close(sparse.compute(tile=16).toarray(), np.eye(40, k=4))
    assert_close(dense.compute(tile=16), S.toarray() + 3)


@pytest.mark.parametrize(
    ("arguments", "built_in", "message"),
    [
        ((lambda x: x[1:], cm.ones(3), 5), ValueError, r"from shape \(3,\) into \(2,\)"),
        ((lambda x: x / 2, 1, 5), TypeError, "from int64 into float64"),
        ((lambda s: s[0], (1, 2), 5), ValueError, "2 matrices, but the step returned 1"),
        ((lambda x: None, 1, 5), TypeError, "returned None"),
        ((abs, cm.ones(3), 5, lambda a, b: a == b), TypeError, r"one boolean.*\.all"),
        ((lambda x: x if x > 0 else -x, 1, 5), TypeError, "inside the step of cm.iterate"),
        ((lambda x: (x + 1).compute(), 1, 5), ValueError, "only inside the step"),
        ((abs, 1, -1), ValueError, "max_iter"),
        ((abs, 1, 5, None, 6), ValueError, "expected_iter must be at most 5"),
    ],
)
def test_a_mistake_names_the_users_line(arguments, built_in, message):
    with pytest.raises(built_in, match=rf"test_loops.py:\d+: .*{message}"):
        cm.iterate(*arguments)


def test_a_matrix_that_escapes_from_a_step_is_refused():
    escaped = []
    loop = cm.iterate(lambda x: escaped.append(x + 1) or escaped[0], 1, 5)
    with pytest.raises(ValueError, match="only inside the step"):
        cm.iterate(lambda x: x + escaped[0], loop.state, 5).state.compute()


@pytest.mark.parametrize("count", [1100, slow(2000)])
def test_more_unrolled_iterations_than_the_stack_is_deep_compile_and_run(count):
    swap, x = cm.asarray([[0, 1], [1, 0]]), cm.asarray([0, 0])
    for _ in range(count):
        x = swap @ x + cm.arange(2)
    assert sys.getrecursionlimit() < count
    assert x.compute().tolist() == [count // 2] * 2


def test_the_work_of_compiling_and_coordinating_grows_linearly():
    """Counts calls, since times would vary. Rows stay on transient nodes, so history piles up."""

    def calls(iterations):
        X, W = cm.asarray(A), cm.eye(12)
        for _ in range(iterations):
            X = cm.tanh(X @ W)
        program = cm.Program(X=X)
        with cProfile.Profile() as profile:
            plan = hand_plan(program, 6, lambda _: (2, 1, 1), transient=1)
            cm.run(program, SimulatedCluster(1, 1), plan=plan)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) < 4.2 * calls(50)


def row_by_row(iterations):
    W = cm.asarray(A / 6)
    return cm.iterate(lambda X: cm.tanh(X @ W), np.tile(A, (4, 1)), iterations)


def test_a_long_loop_takes_constant_space_with_a_sync_every_few_iterations():
    program = cm.Program(X=row_by_row(60).state)
    plan = hand_plan(program, 12, lambda _: (4, 1, 1), syncs=[1], transient=3)
    cluster, held = SimulatedCluster(1, 3), []
    cluster.send = lambda command, send=cluster.send: (
        held.append(len(cluster.held())),
        send(command),
    )
    result = cm.run(
        program, cluster, plan=dataclasses.replace(plan, sync_every={1: 5}), hit_at=0.95
    )
    assert (result.stats["syncs"], result.stats["hits"]) == ([1], 1)
    assert max(held) <= 1 + 4 * 8
    assert result.stats["tiles_recomputed"] <= 4 * 5


def test_a_hit_at_any_event_changes_neither_a_bit_nor_the_count():
    loop = cm.iterate(normalised, cm.ones(12), 100, lambda old, new: abs(new - old).max() < 1e-3)
    program = cm.Program(**loop._asdict())
    plan = hand_plan(program, 4, lambda _: (3, 2, 2))
    calm_cluster = SimulatedCluster(1, 2)
    calm, recomputed = cm.run(program, calm_cluster, plan=plan), 0
    for event in range(calm_cluster.events):
        result = cm.run(program, SimulatedCluster(1, 2, losses={event: ["t0", "t1"]}), plan=plan)
        assert all(same_bits(result[name], calm[name]) for name in calm)
        recomputed += result.stats["tiles_recomputed"]
    assert recomputed
