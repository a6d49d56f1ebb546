"""Nodes of several types in one run: who does how much, whose speed is saved, and the bits."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import cumulon as cm
from cumulon.optimizer.catalog.saved import load_profiles
from cumulon.runtime.protocol import Compute
from cumulon.runtime.worker.arithmetic import describe_arithmetic
from tests.support import simulator
from tests.support.helpers import hand_plan, same_bits
from tests.support.marks import slow
from tests.support.rented_simulator import RentedSimulator
from tests.support.simulator import Fault, Simulator

X = cm.random.normal(size=(48, 48), seed=0)
JOBS = 6
CHAIN = cm.Program(Y=cm.iterate(lambda Y: cm.tanh(Y @ X), X, JOBS).state)
JOB_FLOPS = 2 * 48**3


class MixedSimulator(Simulator):
    """Each node is a speed for each of its slots, their number, and optionally its arithmetic."""

    def __init__(self, monkeypatch, *types, tells=False, **options):
        """With `tells`, the cluster has each type's true profile."""
        monkeypatch.setattr(simulator, "TASK_SECONDS", 1e-4)
        self._types, self._tells = {f"t{n}": each for n, each in enumerate(types)}, tells
        super().__init__(0, len(types), **options)
        self.blocks = []

    def machine_of(self, node):
        rate = 1e9 * self._types[node.address][0]
        profile = replace(self.machine, name=node.processor, flops_per_second=rate)
        return profile.with_slots(node.slots) if self._tells else None

    def send(self, command):
        if isinstance(work := command.work, Compute):
            piece, (speed, *_) = work.piece, self._types[command.node]
            tiles = piece.parts * math.prod(work.tiling.grid(piece.job.shape).counts)
            self.blocks.append(piece.block.size)
            seconds = piece.job.flops / JOB_FLOPS * piece.block.size / tiles / speed
            self._after(seconds, partial(self._answer, command))
        else:
            super().send(command)

    def _add(self, address):
        speed, slots, *arithmetic = self._types[address]
        node = super()._add(address)._replace(slots=slots, processor=f"{speed} x {slots}")
        self._nodes[address] = node._replace(arithmetic="".join(arithmetic))
        return self._nodes[address]


@cache
def planned_and_calm(program, tile, split):
    plan = hand_plan(program, tile, lambda _: split, primary=1, transient=3)
    return plan, cm.run(program, plan=plan)


def run(cluster, program=CHAIN, tile=8, split=(2, 2, 1)):
    plan, calm = planned_and_calm(program, tile, split)
    result = cm.run(program, cluster, plan=plan, store="bucket")
    assert all(same_bits(result[name], each) for name, each in calm.items())
    return result.stats


@pytest.mark.parametrize("tells", [slow(True), False])
@pytest.mark.parametrize(
    "types",
    [
        [(1, 1), (1, 1), (0.5, 1), (0.5, 1)],
        slow([(0.3, 1), (1, 1), (1, 1), (1, 1)]),
        slow([(1, 1), (1, 1), (1, 3), (1, 3)]),
        [(1, 1), (1, 1), (0.5, 2), (0.7, 4)],
    ],
)
def test_work_is_shared_by_speed_though_the_plan_has_one_task_a_node(types, tells, monkeypatch):
    stats = run(cluster := MixedSimulator(monkeypatch, *types, tells=tells))
    total = sum(speed * slots for speed, slots in types)
    slowest = min(speed for speed, _ in types)
    # Without a profile, the first job shows the speeds.
    assert cluster.now() < 1.2 * JOBS / total + (not tells) / 4 / slowest
    flops = {each["name"]: each["flops"] for each in stats["node_types"]}
    for speed, slots in types:
        share = types.count((speed, slots)) * speed * slots / total
        assert flops[f"{speed} x {slots}"] / sum(flops.values()) == pytest.approx(share, abs=0.06)


def test_a_task_of_one_tile_is_kept_from_a_node_that_would_end_the_job_later(monkeypatch):
    cluster = MixedSimulator(monkeypatch, (0.1, 1), (1, 1), (1, 1), (1, 1), tells=True)
    stats = run(cluster, tile=24)
    assert stats["node_types"][0]["flops"] == 0 and cluster.now() < 1.1 * JOBS / 2


@pytest.mark.slow
@pytest.mark.usefixtures("long_jobs")
def test_nodes_of_about_one_speed_run_the_plans_own_tasks(monkeypatch):
    run(even := MixedSimulator(monkeypatch, *[(1, 1)] * 4))
    run(close := MixedSimulator(monkeypatch, (1, 1), (1, 1), (0.9, 1), (0.9, 1)))
    assert sorted(close.blocks) == sorted(even.blocks)


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_cut_tasks_keep_the_bits_of_symmetric_and_partial_sums_through_a_loss(seed, monkeypatch):
    gram = cm.tanh(X.T @ X)
    program = cm.Program(G=X @ X.T, Y=(gram @ X) @ (gram @ X).T)
    faults = {10 + 9 * seed: [Fault("kill", f"t{seed}")]}
    types = (1, 1), (0.4, 2), (0.2, 1), (1, 1)
    cluster = MixedSimulator(monkeypatch, *types, tells=True, faults=faults, seed=seed)
    assert run(cluster, program, tile=7, split=(2, 1, 2))["hits"] == 1


def test_a_run_says_once_that_its_nodes_round_differently(monkeypatch):
    alike = MixedSimulator(monkeypatch, (1, 1, "AVX2"), (0.5, 1, "AVX2"))
    assert not run(alike)["mixed_arithmetic"]
    with pytest.warns(RuntimeWarning, match="Some have AVX2; others AVX512") as caught:
        stats = run(MixedSimulator(monkeypatch, (1, 1, "AVX2"), *[(1, 1, "AVX512")] * 3))
    assert stats["mixed_arithmetic"] and stats["warnings"] == [str(each.message) for each in caught]
    assert len(caught) == 1


@pytest.mark.skipif("X86_V3" not in describe_arithmetic(), reason="needs an x86 with AVX2")
@pytest.mark.parametrize(
    ("name", "value", "differs"),
    [
        pytest.param("OPENBLAS_NUM_THREADS", "2", False, marks=pytest.mark.slow),
        ("OPENBLAS_CORETYPE", "Sandybridge", True),
        pytest.param("NPY_DISABLE_CPU_FEATURES", "X86_V3 X86_V4", True, marks=pytest.mark.slow),
        pytest.param("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-FMA,-AVX2", True, marks=pytest.mark.slow),
    ],
)
def test_the_probe_alone_shows_each_choice_that_changes_bits(name, value, differs):
    code = f"from {describe_arithmetic.__module__} import *; print(describe_arithmetic())"
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {name: value})
    assert (other.decode().split()[-1] != describe_arithmetic().split()[-1]) == differs


def test_each_type_is_credited_with_its_own_speed(monkeypatch):
    own = cm.Machine("c7i.2xlarge", "", 4.0, 1, 2**32, 50, *[1e9] * 5, 0.02, 1e-4, spot_price=1.2)
    other = replace(own, name="m7i.2xlarge", flops_per_second=40)
    plan = hand_plan(CHAIN, 12, lambda _: (2, 2, 1), primary=1, transient=3)
    plan = replace(plan, profiles=(own,), pool_profiles=(other,))
    cluster = RentedSimulator(monkeypatch, plan, slowdown=1)
    cluster.machine_of = lambda node: other if node.address in ("t1", "t2") else own
    send = cluster.send

    def send_at_its_speed(command):
        cluster._slot_flops_per_second = 10 if command.node in ("t1", "t2") else 50
        send(command)

    cluster.send = send_at_its_speed
    assert cluster.run_plan(CHAIN, plan).stats["replans"] == []
    saved = {name: each.flops_per_second for name, each in load_profiles().items()}
    assert np.allclose([saved[own.name], saved[other.name]], [50, 10], rtol=0.05)


@pytest.mark.usefixtures("long_jobs")
def test_the_first_node_to_join_after_a_move_does_not_get_a_whole_job(monkeypatch):
    cluster = MixedSimulator(monkeypatch, *[(1, 1)] * 4)
    cluster._types |= {f"t{n}": (1, 1) for n in range(4, 8)}
    cluster._after(0.6, lambda: cluster.kill_transient_nodes() or [])
    for n in range(4):
        cluster._after(0.7 + n / 50, lambda n=n: cluster.inflict(Fault("join", f"t{4 + n}")) or [])
    assert run(cluster)["hits"] == 1 and max(cluster.blocks) == 6 * 6 / 4
