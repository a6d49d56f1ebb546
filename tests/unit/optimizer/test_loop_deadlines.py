"""Deadlines for long loops on a graph, where a plan without a hit can still need its reserve."""

import pytest

import cumulon as cm
from cumulon.algorithms import greedy_color, pagerank

CALM = {"spot_price": 0.05, "interruptions_per_hour": 1e-4, "model_error": 0, "simulations": 100}
OPTIONS = {"machine": "r4.2xlarge", "primary": 0, "zones": "us-east-1a", **CALM}


def graph(n_nodes):
    return cm.placeholder((n_nodes, n_nodes), 30 / n_nodes)


@pytest.mark.slow
def test_a_loop_is_synced_so_that_a_calm_run_needs_no_reserve():
    program = cm.Program(Y=pagerank(graph(210_000_000), max_iter=30, tol=0).scores)
    advice = cm.optimize(program, deadline="28m", max_transient=16, **OPTIONS)
    assert advice.transient and advice.syncs and not advice.outcomes.used_reserve.any()


@pytest.mark.slow
def test_work_that_more_nodes_do_not_speed_up_gets_no_larger_reserve():
    program = cm.Program(Y=greedy_color(graph(2_000_000), 0, expected_iter=1000).colors)
    advice = cm.optimize(program, deadline="6h", max_transient=2, **OPTIONS)
    assert advice.plan.reserve == advice.baseline.primary == 1
