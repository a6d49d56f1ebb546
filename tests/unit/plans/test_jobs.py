"""Fusion, read factors and lineage."""

from collections import Counter

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.physical.evaluation import compute_block
from cumulon.plans.physical.layout import Split, Unrolled, group_into_blocks
from cumulon.plans.physical.lineage import deficient_tiles, lineage
from cumulon.plans.physical.run_history import RunHistory
from cumulon.tiles.grid import region_shape
from tests.support.eager import EagerProgram
from tests.support.helpers import hand_plan
from tests.support.marks import seeds
from tests.support.recovery_oracle import tiles_read_by
from tests.unit.language.programs import Programs


def count_jobs(**outputs):
    return len(cm.Program(**outputs).template.jobs)


def random_layout(seed, kind=cm.Program):
    rng = np.random.default_rng(seed)
    program, _ = Programs(rng).program(10, kind)
    return rng, hand_plan(program, 2, lambda _: rng.integers(1, 4, 3)).layout(program.template)


def test_element_wise_steps_and_transposes_fuse_into_a_product():
    A, B, C = (cm.placeholder((50, 50)) for _ in range(3))
    assert count_jobs(Y=((2 * A).T @ (B - 1)).T / 3 + C) == 1
    assert count_jobs(Y=np.exp(A @ B) @ C) == 2


def test_a_product_that_is_long_inside_gets_its_own_job_so_that_it_can_be_split():
    X = cm.placeholder((100_000, 10))
    first, second = cm.Program(Y=X.T @ X + 1).template.jobs
    assert (first.merge, second.gathers) == ("add", [])


def test_common_subexpressions_are_computed_once():
    A = cm.placeholder((50, 50))
    assert cm.Program(P=A @ A + 1, Q=A @ A - 1).template.flops == 2 * 50**3 + 2 * 50**2


def test_a_cheap_step_on_a_large_input_is_repeated_instead_of_stored():
    X, v = cm.placeholder((100_000, 100)), cm.placeholder((100,))

    def stores_a_copy(step, use, **options):
        program = cm.Program(a=abs(step).max(), b=use(step), rewrite=False)
        template = program.compile(**options)
        return any(job.shape in (X.shape, X.T.shape) for job in template.jobs)

    assert not stores_a_copy(X - v, np.sum)
    assert stores_a_copy(X - v, np.sum, as_version_1=True)
    assert stores_a_copy(cm.exp(X), np.sum)
    assert stores_a_copy(X - v, lambda step: step @ v)


def test_a_sparse_product_with_a_large_dense_side_can_be_split_along_its_inner_axis():
    def step(n):
        G, x, share = cm.placeholder((n, n), density=10 / n), *map(cm.placeholder, [(n,)] * 2)
        return cm.Program(Y=cm.tanh((x * share) @ G))

    assert len(step(10**6).template.jobs) == len(step(10**7).compile(as_version_1=True).jobs) == 1
    scaling, product, _ = step(10**7).template.jobs
    assert (product.inner, len(product.reads)) == (10**7, 2)
    assert scaling.output in product.reads


def test_an_iteration_of_gnmf_takes_no_more_than_the_papers_six_jobs():
    V, W, H = cm.placeholder((900, 400)), cm.placeholder((900, 8)), cm.placeholder((8, 400))
    H = H * (W.T @ V) / (W.T @ W @ H)
    assert count_jobs(H=H, W=W * (V @ H.T) / (W @ H @ H.T)) <= 6


@pytest.mark.parametrize("seed", seeds(60, quick=20))
def test_lineage_is_what_the_kernels_really_read(seed, small_qr_bands):
    rng, layout = random_layout(seed, EagerProgram)
    for job in layout.template.jobs:
        wanted = rng.random(layout.all_tiles(job.output).shape) < 0.3
        read = set().union(*(tiles_read_by(layout, job, *at) for at in np.argwhere(wanted)))
        masks = lineage(job, layout.tiling, wanted)
        assert {(m, *at) for m, mask in masks.items() for at in np.argwhere(mask)} == read


@pytest.mark.parametrize("split", [(1, 1, 1), (2, 3, 1), (3, 1, 2), (1, 4, 3)])
def test_read_factors_are_what_the_tasks_really_read(split):
    A, B, row, column = (cm.placeholder(shape) for shape in ((7, 9), (11, 9), (1, 9), (7, 1)))
    program = cm.Program(Y=((A - row) * column) @ B.T)
    layout = hand_plan(program, 2, lambda _: split).layout(program.template)
    (job,), reads = program.template.jobs, Counter()

    def request(matrix, i, j):
        reads[matrix] += 1
        return lambda: np.ones(region_shape(layout.grid(matrix).region(i, j)))

    blocks = group_into_blocks(layout.all_tiles(job.output), layout.split(job), 1)
    for block in blocks:
        list(compute_block(job, layout.tiling, split[2], block, request))
    assert len(blocks) == np.prod(split)
    assert layout.read_factors == [{m: n / layout.all_tiles(m).size for m, n in reads.items()}]


def test_a_matrix_is_cacheable_while_its_remaining_read_factors_sum_to_more_than_one():
    A, B = cm.placeholder((4, 4)), cm.placeholder((4, 4))
    program = cm.Program(Y=B @ A @ A, rewrite=False)
    layout = hand_plan(program, 2, lambda _: (1, 1, 2)).layout(program.template)
    b, a = 0, 1
    assert [set(factors) for factors in layout.read_factors] == [{b, a}, {2, a}]
    assert layout.cacheable == [{a}, set()]


def test_the_papers_toy_example():
    """Figure 4: four jobs write tiles 0 to 7, two each. The hit comes during job 4."""
    X, mix, w = cm.placeholder((2, 1)), cm.placeholder((2, 2)), cm.placeholder((1, 1))
    second = (X @ w) @ w
    program = cm.Program(Y=(mix @ second).T @ (second @ (2 * w)), rewrite=False)
    template = program.template
    layout = hand_plan(program, 1, lambda _: (2, 1, 1)).layout(template)
    first_tile = {job.output: 2 * (job.number - 1) for job in template.jobs[:4]}
    lost = {1, 2, 4, 5, 7}

    def existing(matrix):
        held = layout.all_tiles(matrix)
        if matrix in first_tile:
            held.flat = [first_tile[matrix] + n not in lost for n in (0, 1)]
        return held

    history = RunHistory(template)
    for _ in range(4):
        history.advance()
    deficient = deficient_tiles(Unrolled(layout, history), existing)
    partial_jobs = {
        template.producer(matrix).number: (first_tile[matrix] + np.flatnonzero(mask)).tolist()
        for matrix, mask in deficient.items()
    }
    assert list(partial_jobs.items()) == [(2, [2]), (3, [4, 5]), (4, [7])]


@pytest.mark.parametrize("seed", range(20))
def test_a_partial_job_is_cut_so_that_no_task_has_more_than_one_slots_share(seed):
    wanted = np.random.default_rng(seed).random((1, 4, 16)) < 0.6
    blocks = group_into_blocks(wanted, Split(1, 4, 1), slots=4)
    tiles = sorted(tile for block in blocks for tile in block.tiles)
    assert tiles == [tuple(at) for at in np.argwhere(wanted[0]).tolist()]
    assert max(block.size for block in blocks) <= -(-len(tiles) // 4)
