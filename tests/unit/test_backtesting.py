import numpy as np
import pytest

import cumulon as cm
from tests.support.helpers import price_records, write_history
from tests.unit.optimizer.support import NODE_EXTRAS, bucket_cost, square_chain

PROGRAM = square_chain(2, 20_000)
TERMS = {"machine": "c1.medium", "primary": 2, "max_transient": 2, "simulations": 300, "runs": 40}
TERMS |= {"model_error": 0}


def test_on_a_flat_history_every_run_costs_the_closed_form(tmp_path):
    path = write_history(tmp_path / "h.json", price_records([0, 5000], [0.02, 0.02]))
    test = cm.backtest(PROGRAM, market=path, **TERMS, folds=2)
    advice = test.folds[0].advice
    hours, requests = 0.05 + advice.workload.unsynced_hours, bucket_cost(advice)
    rate = 2 * 0.145 + 2 * 0.02 + 4 * NODE_EXTRAS
    assert test.observed == (pytest.approx(hours * rate + requests), 1)
    assert test.promised.mean_cost == pytest.approx(test.observed.mean_cost, rel=0.01)
    assert (test.runs, test.disjoint_runs, test.deadline_misses) == (40, 40, 0)


def test_a_plan_never_sees_what_comes_after_its_first_run(tmp_path):
    calm, wild = (
        cm.backtest(PROGRAM, market=write_history(tmp_path / "h.json", records), **TERMS, folds=1)
        for records in (
            price_records([0, 501, 1000], [0.02, later, later]) for later in (0.02, 9.0)
        )
    )
    assert calm.promised == wild.promised
    assert ["more than promised" in str(test.warnings) for test in (calm, wild)] == [False, True]
    assert wild.observed.mean_cost > 0.95 * wild.baseline_cost > calm.observed.mean_cost


@pytest.mark.slow
def test_the_promise_holds_on_a_steady_market_and_so_does_the_deadline(tmp_path):
    rng = np.random.default_rng(0)
    hours = np.column_stack([rng.exponential(3, 800), rng.exponential(1, 800)]).cumsum()
    rows = (f"{time},{count}" for time, count in zip(hours, [0, 4] * 800, strict=True))
    (tmp_path / "h.csv").write_text("\n".join(["hours,nodes", *rows]))
    terms = TERMS | {"market": tmp_path / "h.csv", "spot_price": 0.03, "runs": 400, "primary": None}
    test = cm.backtest(PROGRAM, **terms, deadline="1h", folds=1, sigma=0.5)
    assert test.folds[0].outcomes.used_reserve.any()
    assert test.deadline_misses == 0
    assert test.observed.mean_cost == pytest.approx(test.promised.mean_cost, rel=0.06)


@pytest.mark.parametrize(
    ("market", "message"), [("ec2-2014", "needs a history"), (None, "too little")]
)
def test_what_cannot_be_backtested_is_refused(market, message, tmp_path):
    short = write_history(tmp_path / "h.json", price_records([0, 1.5], [0.02, 0.02]))
    with pytest.raises(cm.CumulonError, match=message):
        cm.backtest(PROGRAM, market=market or short, **TERMS)


def test_the_history_is_not_blamed_for_the_models_error(tmp_path):
    path = write_history(tmp_path / "h.json", price_records([0, 5000], [0.5, 0.5]))
    test = cm.backtest(PROGRAM, market=path, **TERMS | {"model_error": 0.25}, folds=1)
    assert test.observed.p_within_budget < 0.9
    assert not any("no safe guide" in text for text in test.warnings)
