from functools import reduce
from itertools import pairwise
from operator import matmul

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.plans.rewrites.chains import Factor, bracket
from tests.support.helpers import assert_close, products_of
from tests.support.marks import seeds

SYMMETRIC = 100 * 100 * 101
"""The flops of A @ A.T for a 100 x 100 A."""


def product_flops(*outputs, **options):
    program = cm.Program(**{f"Y{n}": y for n, y in enumerate(outputs)}, **options)
    return sum(step.flops() for job in program.template.jobs for step in products_of(job))


def cheapest_by_brute_force(lengths):
    if len(lengths) == 2:
        return 0
    return min(
        cheapest_by_brute_force(lengths[: at + 1])
        + cheapest_by_brute_force(lengths[at:])
        + 2 * lengths[0] * lengths[at] * lengths[-1]
        for at in range(1, len(lengths) - 1)
    )


def test_rsvd_1_becomes_eleven_thin_multiplies():
    jobs = paper_rsvd_1().template.jobs
    assert [(job.shape, job.flops) for job in jobs] == [
        ((2048, 102_400), 2 * 2048 * 102_400**2)
    ] * 11
    assert [job.gathers[0].operands[1].steps[0].transposed for job in jobs] == [False, True] * 5 + [
        False
    ]


@pytest.mark.parametrize("seed", seeds(40, quick=10))
def test_a_chain_costs_what_brute_force_finds_and_keeps_its_value(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 30, rng.integers(3, 9)).tolist()
    arrays = [rng.normal(size=shape) for shape in pairwise(lengths)]
    lazy = [cm.asarray(array) for array in arrays]
    while len(lazy) > 1:
        at = rng.integers(len(lazy) - 1)
        left, right = lazy[at : at + 2]
        lazy[at : at + 2] = [left @ right if rng.random() < 0.5 else (right.T @ left.T).T]
    assert product_flops(lazy[0]) == cheapest_by_brute_force(lengths)
    assert_close(lazy[0].compute(tile=8), reduce(matmul, arrays))


def test_a_very_long_chain_keeps_its_thinnest_side():
    lengths = [50] * 200 + [2] + [50] * 300
    assert (
        bracket(tuple(Factor(*shape) for shape in pairwise(lengths))).flops == 499 * 2 * 50 * 50 * 2
    )
    A, x = cm.placeholder((100, 100)), cm.placeholder(100)
    assert product_flops(reduce(matmul, [A] * 2000) @ x) == 2000 * 2 * 100 * 100


def test_a_power_is_squared_or_applied_factor_by_factor_whichever_is_cheaper():
    A, B, x = cm.placeholder((100, 100)), cm.placeholder((100, 100)), cm.placeholder(100)
    square = 2 * 100**3
    assert product_flops(cm.linalg.matrix_power(A, 6)) == 3 * square
    assert product_flops(B @ cm.linalg.matrix_power(A, 50)) == 8 * square
    assert product_flops(cm.linalg.matrix_power(A, 6).T @ x) == 6 * square // 100
    assert product_flops(cm.linalg.matrix_power(A, 2**40) @ x) == 40 * square + square // 100


def test_a_shared_product_is_opened_only_if_nothing_else_needs_it():
    A, G = cm.placeholder((100, 100)), cm.placeholder((2, 100))
    S, thin = A @ A.T, 2 * 2 * 100 * 100
    assert product_flops(G @ S @ S.T @ S) == 6 * thin
    assert product_flops(G @ S @ S, S) == 2 * thin + SYMMETRIC


def test_a_product_that_a_loop_repeats_is_opened_until_keeping_it_is_cheaper():
    def flops(iterations):
        A, X = cm.placeholder((100, 100)), cm.placeholder((100, 5))
        for _ in range(iterations):
            X = A @ A.T @ X / 10
        return product_flops(X)

    thin = 2 * 100 * 100 * 5
    assert (flops(3), flops(50)) == (6 * thin, SYMMETRIC + 50 * thin)


def test_a_shared_product_is_not_opened_by_some_while_another_keeps_it():
    A, x, wide = cm.placeholder((100, 100)), cm.placeholder(100), cm.placeholder((100, 900))
    S = A @ A.T
    assert product_flops(S @ x, S @ wide) == SYMMETRIC + 2 * 100 * 100 * (1 + 900)


def test_ties_and_rewrite_false_keep_the_written_order():
    A, B, x = cm.placeholder((9, 9)), cm.placeholder((9, 9)), cm.placeholder(9)
    assert cm.Program(Y=A @ (B @ A)).template.rewrites == ()
    assert product_flops(A @ B @ x, rewrite=False) == 2 * 9**3 + 2 * 9**2


def test_reordering_does_not_drop_to_single_precision():
    rng = np.random.default_rng(0)
    g, b, c = rng.normal(size=(40, 40)), *(rng.normal(size=s).astype("f4") for s in ((40, 40), 40))
    lazy = cm.asarray(g) @ b @ c
    assert product_flops(lazy) == 2 * 2 * 40 * 40
    np.testing.assert_allclose(lazy.compute(), g @ b @ c, rtol=1e-11)
