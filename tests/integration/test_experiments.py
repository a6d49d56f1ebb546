"""Each experiment at a small size, and the paper's findings."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from experiments import backtest, mini_batches, out_of_core, rsvd_saving, speed
from experiments._support.tricky import PRICES_PER_HOUR, tricky_costs
from experiments._support.workloads import WORKLOADS
from tests.support.helpers import ROOT
from tests.support.paper import OneCluster, rsvd_chain
from tests.unit.optimizer.support import NODE_EXTRAS

PAPER_BASELINES = {"RSVD-1": 5.09, "RSVD-1, hourly": 5.22, "MM-50": 28.31}
"""In dollars, as published. The preset's speed is fitted to the first."""


def quick(experiment):
    command = importlib.import_module(f"experiments.{experiment}").main
    done = CliRunner().invoke(command, ["--quick", "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def quick_as_a_script(experiment):
    """For one that sends its own functions to workers, which cannot import `experiments`."""
    command = [sys.executable, "-m", f"experiments.{experiment}", "--quick", "--json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


@pytest.mark.slow
def test_the_speed_benchmark_computes_the_right_results():
    for name, workload in WORKLOADS.items():
        arrays = workload.inputs(25)
        found = [y.compute() for y in workload.program(cm, *map(cm.asarray, arrays))]
        error = workload.error(found, workload.by_peer(*arrays), *arrays)
        assert error < (1e-5 if "float32" in name else 1e-10), name
    multiply = WORKLOADS["multiply"]
    assert speed.against_peer(multiply, multiply.inputs(32), 1)["error"] < 1e-12


@pytest.mark.skipif(sys.platform != "linux", reason="each mock instance needs its own address")
@pytest.mark.slow
def test_outputs_that_pass_through_the_driver_are_billed_as_forecast():
    assert quick_as_a_script("whole_bill")["one_primary"]["transfer"]["ratio"] == pytest.approx(1)


@pytest.mark.slow
def test_the_recovery_benchmarks_lose_and_redo_work():
    assert 0 < quick_as_a_script("redone_work")["worst"] < 0.5
    assert quick("coordinator_scale")["hit"]["tiles_recomputed"] > 0


@pytest.mark.slow
def test_the_mini_batch_benchmark_agrees_with_numpy_through_a_hit():
    figures = mini_batches.measured(20_000, 1, hit_at=0.5)
    assert figures["hits"] == 1 and figures["error"] < 1e-12


@pytest.mark.slow
def test_the_graph_algorithms_agree_with_graphblas():
    figures = quick("graph_speed")
    assert [figures[row]["error"] for row in ("shortest_paths", "components", "grid")] == [0] * 3


@pytest.mark.slow
def test_the_estimators_end_at_their_peers_loss():
    rows = [row for row in quick("estimators").values() if isinstance(row, dict)]
    assert len(rows) == 12
    assert max(row["loss_ratio"] for row in rows) < 1.02


@pytest.mark.slow
def test_no_textbook_program_compiles_to_much_more_than_its_best_order():
    figures = quick("compiler")
    rows = [row for row in figures.values() if isinstance(row, dict)]
    assert len(rows) == 10
    assert all(row["compiled"] <= 1.05 * row["best"] < row["written"] for row in rows)


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.slow
def test_the_memory_benchmarks_run_and_agree_with_scipy(tmp_path):
    figures = quick("sparse_memory")
    assert figures["masked_sum"]["relative_error"] < 1e-12
    assert figures["pca"]["relative_error"] < 1e-6
    out_of_core._write_input(tmp_path, 5000)
    assert out_of_core._run(tmp_path, 5000, "512MiB")["relative_error"] < 1e-14
    loops = quick("long_loops")
    assert loops["200 iterations"]["jobs"] < 20 <= loops["20 iterations"]["jobs"]


@pytest.mark.slow
def test_the_large_graph_has_the_scores_that_scipy_gives():
    figures = quick_as_a_script("large_graph")
    assert figures["3,000,000 lines"]["error"] + figures["a tenth of the lines"]["error"] < 1e-12


@pytest.mark.slow
def test_the_accuracy_benchmark_times_a_planned_run():
    (times,) = quick("accuracy")["tuning_one_node"]["seconds"].values()
    assert min(times["predicted"], *times["actual"]) > 0


@pytest.mark.slow
def test_the_search_benchmark_finds_no_disagreement():
    figures = quick("search_speed")
    assert figures["cells_with_other_greedy_syncs_or_risk"] == 0
    assert figures["largest_relative_cost_difference"] < 1e-9


@pytest.mark.slow
def test_the_fit_reaches_the_papers_baseline_and_a_slower_network_needs_faster_arithmetic():
    figures = quick("rsvd_saving")["125 MB/s"]
    assert figures["baseline"] == pytest.approx(PAPER_BASELINES["RSVD-1"], rel=0.01)
    assert rsvd_saving.with_network(0.5).flops_per_second > 1e9 * figures["fitted_gflops"]


@pytest.mark.slow
def test_the_accuracy_experiment_finds_the_best_syncs_and_a_risk_that_holds():
    figures = quick("optimizer_accuracy")
    assert figures["syncs_mm_1"]["worst_over_exhaustive"] <= 1.005
    assert figures["risk_usual"]["least_over_sigma"] > -0.005


def test_a_tenth_of_a_product_needs_four_fifths_of_its_operand():
    figures = quick("figure_05")
    assert figures["needed_at_0.1"] == pytest.approx(0.8, abs=0.01)
    assert figures["mean_distance_from_lineage"] < 0.02


@pytest.mark.slow
def test_syncs_pay_at_read_factor_1_and_hardly_at_5():
    figures = quick("figure_06")
    low, high = (figures[f"read_factor_{n}"] for n in (1, 5))
    assert low["expected_cost"] < 0.96 * low["without_a_sync"]
    assert high["expected_cost"] > 0.98 * high["without_a_sync"]


def test_a_sync_comes_just_before_each_price_peak():
    figures = quick("figure_07")
    assert [job + 1 for job in figures["best"]["syncs"]] == figures["jobs_under_way_at_the_peaks"]


@pytest.mark.slow
def test_the_baselines_are_within_15_percent_of_the_papers():
    found = {
        "RSVD-1": quick("figure_01")["sigma 0.9"]["baseline"],
        "RSVD-1, hourly": quick("figure_13")["hourly"]["baseline"],
        "MM-50": quick("figure_08")["baseline_with_the_papers_split_and_no_memory_bound"],
    }
    assert found == pytest.approx(PAPER_BASELINES, rel=0.15)
    hourly_cost = 3 * C1_MEDIUM.on_demand_price
    whole_hours = np.ceil(found["RSVD-1"] / hourly_cost)
    assert found["RSVD-1, hourly"] == pytest.approx(whole_hours * hourly_cost, abs=0.01)


@pytest.mark.slow
def test_each_multiply_adds_the_same_to_the_baseline_and_every_length_gets_spot_nodes():
    baselines = quick("figure_11")["baseline"]
    assert np.diff(baselines) == pytest.approx(baselines[0], rel=0.1)
    assert [nodes > 0 for nodes in quick("table_1")["transient"]] == [True] * len(baselines)


@pytest.mark.slow
def test_a_higher_bid_is_hit_less_often():
    figures = quick("figure_12")
    assert figures["fitted_at_0.05"]["p_hit"] > figures["fitted_at_0.25"]["p_hit"]


@pytest.mark.slow
def test_the_tricky_user_pays_more_the_slower_nodes_start():
    figures = quick("figure_14")
    costs = [figures[f"tricky_{minutes}_minutes"]["expected_cost"] for minutes in (0, 10, 30)]
    assert costs == sorted(costs)


def test_the_tricky_users_bills_by_hand():
    workload = OneCluster(rsvd_chain(), 60, quick=True).workload
    assert workload.longest_hours < 1
    flat, late_hit, early_hit = prices = np.full((3, 20 * PRICES_PER_HOUR), 0.02)
    late_hit[PRICES_PER_HOUR - 1 :] = early_hit[1:] = 1
    calm, free, alone = tricky_costs(workload, 0.145, prices.T, 0)
    assert calm == pytest.approx(3 * 0.145 + 60 * flat[0])
    assert free == pytest.approx(3 * 0.145)
    # Five minutes of 60 more nodes save the primary ones under two of their 11.7 hours.
    assert alone == pytest.approx(3 * 0.145 * 11)


@pytest.mark.slow
def test_a_paced_run_through_a_hit_is_never_much_faster_than_predicted():
    """A busy computer can only make it slower."""
    figures = quick("figure_10")
    assert figures["actual_seconds"][0] > 0.5 * figures["predicted_seconds"][0]


@pytest.mark.slow
def test_the_deadline_policy_is_nearest_to_omniscience_on_the_real_traces(shared):
    gaps = quick("deadline")["mean_gap"]
    assert 0 < gaps["cumulon"] == min(gaps.values())


@pytest.mark.slow
def test_a_backtest_on_a_calm_real_history_saves_what_hindsight_would(shared):
    figures = quick("backtest")
    assert figures["observed"] == pytest.approx(figures["hindsight"], abs=0.01)
    # Renting only spot nodes saves what their price does, since none is ever lost.
    source = backtest.SOURCES[0]
    records = json.loads((shared / source.file).read_text())["SpotPriceHistory"]
    spot_price = np.median([float(record["SpotPrice"]) for record in records])
    saving = 1 - (spot_price + NODE_EXTRAS) / (source.on_demand_price + NODE_EXTRAS)
    assert figures["naive"] == pytest.approx(saving, abs=0.01)


@pytest.mark.slow
def test_the_stall_policy_beats_always_waiting_and_always_leaving():
    delays = quick("stalls")["heavy-tailed 0"]
    assert (np.array(delays["policy"]) < np.minimum(delays["wait"], delays["leave"])).all()
    assert delays["mean_error_seconds"] < delays["of_the_past_mean"]


@pytest.mark.slow
def test_a_factor_larger_than_the_nodes_memory_keeps_its_bits_through_a_kill():
    figures = quick("large_cholesky")
    assert figures["relative_error"] < 1e-14
    assert max(figures["primary_peak_mib"], figures["transient_peak_mib"]) < 512
    assert (figures["through_a_hit"]["hits"], figures["through_a_hit"]["same_bits"]) == (1, True)


@pytest.mark.slow
def test_a_long_colouring_keeps_its_deadline_at_a_calm_markets_price(shared):
    figures = quick("hourglass")
    players = figures["colouring at 100%"]
    assert figures["late_runs"] == 0 and figures["colouring"]["minutes"] == pytest.approx(240, 0.1)
    # No node is ever lost there, so an eager run does as well.
    assert players["cumulon"][0] == pytest.approx(players["eager"][0], abs=0.05)


@pytest.mark.slow
def test_a_brief_job_takes_spot_nodes_where_many_syncs_would_make_it_late(shared):
    from experiments import hourglass

    (score,) = hourglass.one_workload("shortest paths", True, [0.7])["scores"][0.7]["cumulon"]
    assert score.cost < 0.9 and not score.late_share


@pytest.mark.slow
def test_a_graph_with_hubs_takes_no_more_rounds_than_a_deadline_allows_for():
    for estimated, counted in quick("graph_rounds")["R-MAT"].values():
        assert estimated / 3 < counted <= 2 * estimated
