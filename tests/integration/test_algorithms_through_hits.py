import numpy as np
import pytest
from scipy import sparse

import cumulon as cm
from tests.support.helpers import hand_plan, same_bits
from tests.support.marks import slow_except
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import Fault, Simulator
from tests.unit.algorithms.calls import CALLS, GRAPH_CALLS, VARIANTS
from tests.unit.algorithms.support import counts, linear_targets, program_of

X = counts(70, 70)
INPUTS = cm.asarray(sparse.csr_array(X)), cm.asarray(linear_targets(X) > 0)
TILE = 36
ALL = CALLS | VARIANTS | GRAPH_CALLS


def spread_out(program, split):
    """Left to itself, the splitter may keep jobs this small on the primary node."""
    return hand_plan(program, TILE, lambda job: split)


def assert_same_bits(result, calm):
    assert [name for name in calm if not same_bits(result[name], calm[name])] == []


@pytest.mark.parametrize(
    "name", slow_except(ALL, "rsvd", "ridge by cg", "masked nmf", "components")
)
def test_simulated_hits_change_no_bit(name):
    program = program_of(ALL[name](*INPUTS))
    plan, cluster = spread_out(program, (2, 1, 2)), SimulatedCluster(1, 2)
    calm = cm.run(program, cluster, plan=plan)
    recomputed = 0
    for seed, share in enumerate([0.15, 0.5, 0.85, *np.linspace(0.01, 0.99, 20)]):
        # Much of a loop is small and safe at once, so go on until a hit has cost something.
        if seed >= 3 and recomputed:
            break
        # The last few events only deliver the results, so a loss then is no hit.
        losses = {min(int(share * cluster.events), cluster.events - 4): ["t0", "t1"]}
        result = cm.run(program, SimulatedCluster(1, 2, seed=seed, losses=losses), plan=plan)
        assert result.stats["hits"] >= 1
        assert_same_bits(result, calm)
        recomputed += result.stats["tiles_recomputed"]
    assert recomputed


@pytest.mark.parametrize("name", CALLS | GRAPH_CALLS)
def test_killed_processes_change_no_bit(name, refilled):
    program = program_of(ALL[name](*INPUTS))
    plan = spread_out(program, (2, 1, 1))
    calm = cm.run(program, SimulatedCluster(1, 2), plan=plan)
    result = cm.run(program, cluster := refilled(1), plan=plan, hit_at=0.5)
    assert [node.role for node in cluster.nodes] == ["primary"]
    assert result.stats["hits"] == 1
    assert_same_bits(result, calm)


@pytest.mark.parametrize("name", slow_except(GRAPH_CALLS, "colouring", "triangles"))
def test_losing_one_node_and_then_all_changes_no_bit_of_a_graphs_result(name, long_jobs):
    program, cluster = program_of(GRAPH_CALLS[name](*INPUTS)), Simulator(1, 2)
    plan = spread_out(program, (2, 1, 2))
    calm, third = cm.run(program, cluster, plan=plan), cluster.events // 3
    all_others = [Fault("kill", "p0"), Fault("kill", "t1"), Fault("join", "t2")]
    faults = {third: [Fault("kill", "t0")], 2 * third: all_others}
    result = cm.run(program, Simulator(1, 2, faults=faults), plan=plan)
    assert result.stats["hits"] == 2
    assert_same_bits(result, calm)
