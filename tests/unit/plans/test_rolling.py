"""Steps that a Python loop writes out are rolled into a loop, and give NumPy's results."""

import random

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.resources import ClusterSize
from cumulon.tiles.grid import Tiling
from tests.support.marks import slow, slow_except

RNG = np.random.default_rng(0)
M = RNG.normal(size=(60, 60))
A, B = M @ M.T / 60 + 0.05 * np.eye(60), RNG.normal(size=60)
STEPS = 45


def power_iteration(xp, a, x):
    for _ in range(STEPS):
        x = a @ x
        x = x / xp.linalg.norm(x)
    return x, x @ a @ x


def momentum(xp, a, b):
    before = x = 0 * b
    for _ in range(STEPS):
        x, before = x - 0.1 * (a @ x - b) + 0.5 * (x - before), x
    return (x,)


def conjugate_gradients(xp, a, b):
    a = a @ a + 0.5 * a
    x, r, p, size = 0 * b, b, b, b @ b
    for _ in range(STEPS):
        alpha = size / (p @ (a @ p) + 9)
        x, r = x + alpha * p, r - alpha * (a @ p)
        p, size = r + 0.5 * (r @ r) / size * p, r @ r
    return x, r


def factorization(xp, a, b):
    V, W = abs(a), abs(a[:, :4]) + 1
    H = W.T + 1
    for _ in range(STEPS):
        H = H * (W.T @ V) / (W.T @ W @ H)
        W = W * (V @ H.T) / (W @ (H @ H.T))
    return W, H


def two_loops(xp, a, x):
    return momentum(xp, a, power_iteration(xp, a, x)[0])


def scaled_by_an_early_step(xp, a, x):
    states = [x]
    for _ in range(STEPS):
        states.append(xp.tanh(a @ states[-1]))
    return (states[-1] / xp.linalg.norm(states[3]),)


def every_step_is_read(xp, a, x):
    losses = []
    for _ in range(STEPS):
        losses.append((x := xp.tanh(a @ x)).sum()[None])
    return x, xp.concat(losses)


def shrinking_steps(xp, a, x):
    for k in range(STEPS):
        x = x - a @ x / (k + 5)
    return (x,)


def few_rows(xp, a, _):
    X = a
    for _ in range(STEPS):
        X = 0.5 * X + xp.tanh(X @ a) / 9
    return (X[:2],)


def element_wise(xp, _, x):
    for _ in range(STEPS):
        x = xp.cos(x)
    return (x,)


def program_of(function):
    results = function(cm, cm.asarray(A), cm.asarray(B))
    return cm.Program(**{f"Y{n}": each for n, each in enumerate(results)})


def check(function, **options):
    result = cm.run(program := program_of(function), **options)
    for n, expected in enumerate(function(np, A, B)):
        np.testing.assert_allclose(result[f"Y{n}"], expected, rtol=1e-7, atol=1e-10)
    return program.template


@pytest.mark.parametrize(
    ("function", "loops"),
    [
        *[(each, 1) for each in (power_iteration, momentum, conjugate_gradients, factorization)],
        (scaled_by_an_early_step, 1),
        (two_loops, 2),
        *[(each, 0) for each in (every_step_is_read, shrinking_steps, few_rows, element_wise)],
    ],
)
def test_a_repeated_step_is_compiled_once_where_that_loses_nothing(function, loops):
    template = check(function)
    assert len(template.loops) == loops
    assert not loops or len(template.jobs) < STEPS


@pytest.mark.parametrize("function", [power_iteration, slow(momentum), slow(conjugate_gradients)])
def test_the_loop_takes_no_more_flops(function):
    program = program_of(function)
    assert program.template.flops <= 1.02 * program.compile(as_version_1=True).flops


def sparse_quotients():
    V, W, H = cm.placeholder((10**5, 10**5), density=1e-4), cm.ones((10**5, 8)), cm.ones((8, 10**5))
    for _ in range(35):
        H = H * (W.T @ (V / (W @ H)))
        W = W * ((V / (W @ H)) @ H.T)
    return cm.Program(W=W)


def chain_of_products():
    a, x = cm.placeholder((500, 500)), cm.ones((500, 1))
    for _ in range(35):
        x = x + (a * x) @ a @ x
    return cm.Program(x=x)


@pytest.mark.parametrize("make", [sparse_quotients, chain_of_products])
def test_a_step_does_not_end_in_a_product_that_would_never_be_computed(make):
    rolled, written = (make().compile(as_version_1=each) for each in (False, True))
    assert len(rolled.loops) == 1 and rolled.flops <= 1.02 * written.flops
    assert max(m.nbytes for m in rolled.matrices) <= max(m.nbytes for m in written.matrices)


@pytest.mark.parametrize("seed", slow_except(range(200), *range(8)))
def test_random_recurrences_give_numpys_results(seed):
    def recurrence(xp, a, b):
        rng = random.Random(seed)
        picks = [[rng.randrange(3 + n) for _ in range(3)] for n in range(rng.randint(1, 4))]
        following = [2 + len(picks), *(rng.randrange(3 + len(picks)) for _ in range(2))]
        odd_step, state, seen = rng.randrange(3 * STEPS), [b, b, b / 2], []
        for step in range(STEPS):
            for i, j, k in picks:
                sign = -1 if step == odd_step else 1
                state.append(xp.tanh(sign * (a @ state[i]) / 9 + state[j] / 3) - state[k] / 4 + b)
            seen.append(rng.choice(state))
            state = [state[at] for at in following]
        return *state[: rng.randint(1, 3)], *rng.sample(seen, rng.randint(0, 1))

    check(recurrence)


def test_a_plan_with_a_job_for_each_repeat_is_still_followed():
    template = program_of(power_iteration).compile(as_version_1=True)
    splits = (Split(1, 1, 1),) * len(template.jobs)
    layout = Layout(template, Tiling.fixed(template.lengths, 30), splits)
    plan = cm.Plan.of(layout, "test", ClusterSize(1, 0), None, {})
    result = cm.run(program_of(power_iteration), plan=plan)
    assert result.stats["jobs"] == len(template.jobs) > 2 * STEPS
    np.testing.assert_allclose(result["Y0"], power_iteration(np, A, B)[0])
