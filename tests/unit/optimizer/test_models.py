"""The time and recovery models, against closed forms and against the runtime itself."""

import heapq
import json
import tracemalloc
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.catalog.presets import C1_MEDIUM, find_machine
from cumulon.optimizer.model.recovery import hours_left, make_timetable, uncovered
from cumulon.optimizer.model.timing import build_workload
from cumulon.plans.physical.evaluation import compute_block
from cumulon.plans.physical.layout import group_into_blocks
from cumulon.plans.physical.lineage import lineage
from cumulon.plans.physical.store_policy import IO_POLICIES, StorePolicy
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import BucketSpeed, ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.plans.time_model.waves import makespan
from cumulon.runtime.host import local_machine
from cumulon.tiles.grid import region_shape
from tests.support.helpers import FIXTURES, hand_plan
from tests.support.marks import slow
from tests.support.recovery_oracle import Witness
from tests.support.simulated import SimulatedCluster
from tests.unit.optimizer.support import COMPUTE_ONLY, square_chain, unit_chain, workload_of


def test_with_free_transfers_time_is_flops_over_speed():
    splitter = Splitter(square_chain(2, 12_000).template, COMPUTE_ONLY)
    workload = build_workload(splitter, ClusterSize(2, 4))
    np.testing.assert_allclose(workload.full_hours * 3600, 2 * 12_000**3 / 6e9)
    np.testing.assert_allclose(workload.alone_hours * 3600, 2 * 12_000**3 / 2e9)


def test_inputs_leave_the_primary_store_once_and_syncs_enter_it_at_their_own_rates():
    machine = replace(COMPUTE_ONLY, egress_bytes_per_second=1e6, ingress_bytes_per_second=1e5)
    X = cm.placeholder((12_000, 12_000))
    template, nbytes = cm.Program(Y=X + 1).template, 8 * 12_000**2
    workload = build_workload(Splitter(template, machine), ClusterSize(2, 6))
    assert workload.full_hours[0] * 3600 == pytest.approx(0.75 * nbytes / 2e6)
    assert workload.sync_hours[0] * 3600 == pytest.approx(0.75 * nbytes / 2e5)
    assert workload.unsynced_hours == pytest.approx(workload.full_hours[0] + workload.sync_hours[0])


@pytest.mark.parametrize("transient", [0, 7, 77])
def test_splits_fit_in_memory_and_fill_the_slots(transient):
    splitter = Splitter(paper_rsvd_1().template, C1_MEDIUM)
    workload = build_workload(splitter, ClusterSize(3, transient))
    assert max(workload.task_bytes) <= C1_MEDIUM.task_memory_bytes
    assert min(split.tasks for split in workload.layout.splits) >= 0.9 * 2 * (3 + transient)


def test_a_tall_gram_matrix_is_split_on_the_inside():
    X = cm.placeholder((10**6, 50))
    template = cm.Program(G=X.T @ X).template
    timed = Splitter(template, C1_MEDIUM).fastest(candidate_tilings(template, 8), ClusterSize(4, 0))
    assert timed.layout.splits == ((1, 1, 8),)


@pytest.mark.parametrize("split", [(1, 1, 1), (2, 3, 1), (6, 1, 1)])
def test_a_task_stays_within_its_predicted_memory(split):
    A, B = cm.placeholder((600, 600)), cm.placeholder((600, 600))
    program = cm.Program(Y=np.exp(A) @ B + A)
    layout = hand_plan(program, 100, lambda _: split).layout(program.template)
    splitter = Splitter(program.template, local_machine(1, 2**30))
    (predicted,) = splitter.measure(layout, ClusterSize(1, 0)).task_bytes
    (job,) = program.template.jobs
    block = group_into_blocks(layout.all_tiles(job.output), layout.split(job), 1)[0]

    def request(matrix, i, j):
        tile = np.ones(region_shape(layout.grid(matrix).region(i, j)))
        return lambda: tile

    tracemalloc.start()
    list(compute_block(job, layout.tiling, 1, block, request))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert predicted / 3 < peak <= predicted


@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
def test_coverage_agrees_with_sampling_the_lineage_function(share):
    """The paper's Figure 5: 225 tiles, and a tenth of the output needs four fifths of A."""
    program = square_chain(1, 15)
    layout = hand_plan(program, 1, lambda _: (15, 15, 1)).layout(program.template)
    rng, (job,) = np.random.default_rng(0), program.template.jobs
    masks = (rng.random((1, 15, 15)) < share for _ in range(400))
    sampled = np.mean([lineage(job, layout.tiling, mask)[0].mean() for mask in masks])
    coverage = 1 - uncovered(np.array(share), layout.read_factors[0][0])
    assert coverage == pytest.approx(sampled, abs=0.02)


def test_work_left_by_hand():
    workload = unit_chain(3, ClusterSize(1, 1), read_factor=2)
    timetable = make_timetable(workload, np.array([[False, True], [False] * 2, [False] * 2]))
    left = hours_left(
        workload, timetable, np.repeat([0, 1], 4), np.tile([0, 1.25, 1.5, 2], 2)
    ).reshape(2, 4)
    # Half way through job 2, 3/4 of it is deficient: all that no primary node wrote. So all of
    # job 1 that is absent from the primary store, 1/4, is needed.
    assert left[0, [0, 2]] == pytest.approx([3, 1 + 3 / 4 + 1 / 4])
    # Half way through the sync; at its end; half way through job 2.
    assert left[1] == pytest.approx([3, 2 + 1 / 4, 2, 1 + 3 / 4])


@pytest.mark.parametrize("split", [slow((24, 1, 1)), (12, 2, 1), slow((4, 6, 1))])
def test_work_left_is_near_what_the_runtime_then_does_and_errs_on_the_safe_side(split):
    B, A = cm.ones((24, 6)), cm.ones((6, 6))
    for _ in range(6):
        B = B @ A
    program = cm.Program(B=B, rewrite=False)
    plan = hand_plan(program, 1, lambda _: split, transient=3)
    observed = []
    for seed in range(5):
        # Half way through job 5.
        cluster = SimulatedCluster(1, 3, seed=seed, losses={108: ["t0", "t1", "t2"]})
        witness = Witness(cluster, lambda _: set())
        cm.run(program, witness, plan=plan)
        observed.append(len(witness.ordered_after) / (24 * 6))
    workload = unit_chain(6, ClusterSize(1, 3), read_factor=split[1])
    timetable = make_timetable(workload, np.zeros((6, 1), bool))
    predicted = hours_left(workload, timetable, np.array([0]), np.array([4.5])).item()
    assert 0.95 < predicted / np.mean(observed) < 1.25


def list_scheduled(task_seconds, slots):
    """Each of `task_seconds` gives a task's time on a slot."""
    free = [(0.0, slot) for slot in range(slots)]
    for seconds_on in task_seconds:
        now, slot = heapq.heappop(free)
        heapq.heappush(free, (now + seconds_on(slot), slot))
    return max(free)[0]


@pytest.mark.parametrize("seed", range(100))
def test_waves_on_two_speeds_end_when_a_list_schedule_does(seed):
    rng = np.random.default_rng(seed)
    (first, second), tasks = rng.integers(1, 7, 2), int(rng.integers(13, 80))
    seconds = np.exp(rng.uniform(0, 4, 2))
    expected = list_scheduled([lambda slot: seconds[int(slot >= first)]] * tasks, first + second)
    found = makespan(np.array([tasks]), [(first, seconds[:1]), (second, seconds[1:])], 0)
    assert found.item() == pytest.approx(expected)


@pytest.mark.parametrize(("tasks", "slots"), [(2, 2), (16, 16), (100, 100), (64, 16), (40, 16)])
def test_tasks_that_vary_lengthen_a_job_as_in_a_simulation(tasks, slots):
    rng = np.random.default_rng(0)
    draws = [lambda _: rng.normal(1, 0.15)] * tasks
    expected = np.mean([list_scheduled(draws, slots) for _ in range(300)])
    found = makespan(np.array([tasks]), [(slots, np.ones(1))], 0.15)
    assert found.item() == pytest.approx(expected, rel=0.05)


def test_faster_transient_nodes_take_their_share_of_the_work():
    fast = replace(COMPUTE_ONLY, name="fast", flops_per_second=3e9)
    workload = workload_of(square_chain(1, 24_000), 2, 2, COMPUTE_ONLY, transient_machine=fast)
    assert workload.primary_shares == 1 / 4
    assert workload.full_hours * 3600 == pytest.approx(2 * 24_000**3 / 8e9, rel=0.02)
    assert workload.alone_hours * 3600 == pytest.approx(2 * 24_000**3 / 2e9, rel=0.02)


@pytest.mark.parametrize(
    ("split", "on_primary"), [((1, 2, 1), 2), ((2, 2, 1), 2), ((2, 3, 1), 2), ((4, 4, 1), 4)]
)
def test_what_the_primary_tasks_read_is_as_in_counting_every_placement(split, on_primary):
    A = cm.placeholder((4800, 4800))
    program = cm.Program(Y=cm.matmul(A @ A, A, split=split), rewrite=False)
    workload, tasks = workload_of(program, 1, 3), split[0] * split[1]
    readers = set(range(split[1]))
    unread = np.mean([not readers & set(each) for each in combinations(range(tasks), on_primary)])
    assert workload.primary_shares[1] == on_primary / tasks
    assert workload.operands[1][0].unread == pytest.approx(unread)


def test_primaries_that_only_store_do_no_work_until_the_hit():
    policy = StorePolicy(storage_primaries=True)
    workload = workload_of(square_chain(1, 24_000), 2, 4, COMPUTE_ONLY, policy=policy)
    assert workload.primary_shares == 0
    assert workload.full_hours * 3600 == pytest.approx(2 * 24_000**3 / 4e9)
    assert workload.alone_hours * 3600 == pytest.approx(2 * 24_000**3 / 2e9)


def test_the_usual_policy_is_priced_fastest_and_writing_to_the_primary_store_uncached_slowest():
    program = square_chain(3, 30_720)
    hours = [
        workload_of(program, 3, 20, policy=StorePolicy(io)).unsynced_hours for io in IO_POLICIES
    ]
    assert min(hours) == hours[0] < hours[3] == max(hours)


def test_tiles_that_do_not_fit_in_memory_take_the_disks_time():
    X, nbytes = cm.placeholder((16_384, 16_384)), 2**31
    machine = replace(COMPUTE_ONLY, memory_bytes=nbytes, disk_bytes_per_second=1e8)
    workload = workload_of(cm.Program(Y=X + 1), 1, 0, machine)
    # Y takes the place of X, and the share of each that does not fit is moved once.
    spilled_share = 1 - workload.tile_memory_bytes / nbytes
    assert 0.1 < spilled_share < 0.75
    assert workload.full_hours * 3600 == pytest.approx([2 * spilled_share * nbytes / 1e8], rel=0.05)


def test_a_version_1_machine_profile_opens_and_is_saved_as_it_was(tmp_path):
    machine = find_machine(FIXTURES / "machine-v1.json")
    assert (machine.name, machine.slots, machine.on_demand_price) == ("example", 4, 0.4)
    machine.save(tmp_path / "machine.json")
    saved = json.loads((tmp_path / "machine.json").read_text())
    assert saved == json.loads((FIXTURES / "machine-v1.json").read_text()) | {"version": 2}


def test_a_profile_with_a_bucket_is_saved_as_it_was_read(tmp_path):
    machine = find_machine(newest := FIXTURES / "machine-v2.json")
    assert machine.slowed(2).bucket == BucketSpeed(2e8, 4e7, 0.04)
    machine.save(tmp_path / "machine.json")
    assert (tmp_path / "machine.json").read_text() == newest.read_text()
