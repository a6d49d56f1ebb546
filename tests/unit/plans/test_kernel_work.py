"""The counts behind `KernelCosts`, against counts made from the programs' text."""

from dataclasses import replace

import pytest

import cumulon as cm
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import ClusterSize, KernelCosts
from cumulon.plans.time_model.job_cases import JobCases
from cumulon.plans.time_model.job_form import job_forms
from cumulon.plans.time_model.kernel_work import Kind
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.host import local_machine
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.grid import Tiling

N, WHOLE = 4096, Split(1, 1, 1)
X, Y = cm.placeholder((N, N)), cm.placeholder((N, N))
MACHINE = replace(local_machine(4, 2**36), kernel_costs=KernelCosts())


def work(matrix, tile=N, split=WHOLE):
    """Of one task of the first job, by kind."""
    template = cm.Program(Y=matrix).template
    splits = (split, *[WHOLE] * (len(template.jobs) - 1))
    tiling = Tiling.fixed(template.lengths, tile)
    return JobCases.of(template, False).with_splits(tiling, (), splits).sizes.kernel_work[:, 0]


def seconds(matrix, machine, tile=1024):
    template = cm.Program(Y=matrix).template
    tilings = [Tiling.fixed(template.lengths, tile)]
    return Splitter(template, machine).fastest(tilings, ClusterSize(1, 0)).seconds


@pytest.mark.parametrize(
    ("matrix", "passes"),
    [
        *[(X + Y, 0), (X.sum(axis=0), 0), ((X + 1).sum(axis=0), 2)],
        *[((X + 1) * 2, 2), ((X + 1) * (Y + 1), 4), (X * Y + X, 3)],
    ],
)
def test_passes_between_the_first_read_and_the_last_write_stay_in_the_cache(matrix, passes):
    for tile in (N, 128):
        counted = work(matrix, tile)[[Kind.PASSES, Kind.CACHED_PASSES]]
        assert counted == pytest.approx([0, passes * N**2], abs=N)


def test_a_step_before_a_product_goes_through_memory_unless_its_tiles_are_small():
    vector = cm.placeholder((N, 1))
    plain, with_step = X @ vector, cm.exp(X) @ vector
    added = [(work(with_step, tile) - work(plain, tile))[Kind.PASSES] for tile in (N, 128)]
    assert added == pytest.approx([2 * N**2, 0], abs=N)


def test_a_task_has_its_share_of_a_product_and_single_precision_counts_half():
    assert work(X @ Y, 1024, Split(2, 4, 2))[Kind.FLOPS] == 2 * N**3 / 16
    assert work(X.T @ X)[Kind.FLOPS] == N**3
    narrow = cm.placeholder((N, N), dtype="float32")
    assert work(narrow @ narrow)[Kind.FLOPS] == N**3


def test_smaller_tiles_are_packed_more_often_and_a_vector_never():
    assert work(X @ Y, N // 4)[Kind.PACKED] == 4 * work(X @ Y)[Kind.PACKED] > 0
    assert work(X @ cm.placeholder((N, 1)))[Kind.PACKED] == 0


def test_a_sparse_product_misses_the_cache_only_with_a_large_dense_tile():
    product = cm.placeholder((10**6, 10**6), density=1e-5) @ cm.placeholder((10**6, 16))
    large, small = work(product, 10**6), work(product, 4000)
    assert large[Kind.SPARSE_FLOPS] == small[Kind.SPARSE_FLOPS] == pytest.approx(2 * 1e7 * 16)
    assert small[Kind.SCATTERED] == 0
    assert large[Kind.SCATTERED] >= 1e7 * 16


def test_a_wide_sparse_product_misses_the_cache_less_if_it_has_the_entries_for_strips():
    def fetches_for_an_entry(density):
        product = cm.placeholder((10**5, 10**5), density=density) @ cm.placeholder((10**5, 64))
        return work(product, 10**5)[Kind.SCATTERED] / (density * 10**10)

    assert fetches_for_an_entry(2e-3) < 10 < 64 < fetches_for_an_entry(2e-4)


def test_the_rows_of_nearly_empty_long_tiles_cost_no_more_than_their_entries():
    product = cm.placeholder((2**20, 2**20), density=1e-5) @ cm.placeholder((2**20, 1))
    whole, short, shorter = (work(product, 2**power)[Kind.SCALAR] for power in (20, 17, 15))
    assert whole < short == shorter


def test_jobs_that_differ_only_in_a_function_are_timed_apart():
    template = cm.Program(A=cm.sin(X), B=cm.negative(Y), C=cm.sin(cm.placeholder((N, N)))).template
    assert len(set(map(id, job_forms(template)))) == 2
    assert seconds(cm.sin(X), MACHINE) > seconds(cm.exp(X), MACHINE) > seconds(-X, MACHINE)
    plain = replace(MACHINE, kernel_costs=None)
    assert seconds(cm.sin(X), plain) == seconds(-X, plain)


def test_more_slots_hardly_speed_up_a_qr_that_holds_the_interpreter_lock():
    def speed_up(columns):
        r = cm.linalg.qr(cm.placeholder((2**20, columns)), mode="r")
        return seconds(r, MACHINE.with_slots(1)) / seconds(r, MACHINE)

    assert speed_up(100) < 2 < 3 < speed_up(600)


def test_second_copies_cost_their_bytes_only_among_several_primary_nodes():
    template = cm.Program(Y=X + 1).template
    layout = Layout(template, Tiling.fixed(template.lengths, N // 4), (Split(4, 4, 1),))
    plain = replace(MACHINE, task_seconds=1e-9)

    def added_seconds(size, store="nodes"):
        machines = replace(plain, mirror_bytes_per_second=1e8), plain
        splitters = (Splitter(template, each, policy=StorePolicy(store=store)) for each in machines)
        with_copies, without = (each.measure(layout, size).seconds for each in splitters)
        return with_copies - without

    assert added_seconds(ClusterSize(4, 0)) == pytest.approx(8 * N**2 / 4 / 1e8)
    assert added_seconds(ClusterSize(1, 3)) == added_seconds(ClusterSize(4, 0), "bucket") == 0


def test_a_slowed_profile_slows_every_kind_of_work():
    matrix = cm.sin(cm.exp(X @ Y).T + cm.placeholder((N, N), density=0.01) @ X)
    assert seconds(matrix, MACHINE.slowed(3)) == pytest.approx(3 * seconds(matrix, MACHINE))


def test_costs_are_saved_with_a_profile_and_checked(tmp_path):
    MACHINE.save(path := tmp_path / "machine.json")
    assert cm.Machine.load(path) == MACHINE
    path.write_text(path.read_text().replace('"exp_passes": ', '"exp_passes": -'))
    with pytest.raises(BadValueError, match="exp_passes"):
        cm.Machine.load(path)
