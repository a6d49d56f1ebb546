import gzip
import json

import numpy as np
import pytest
from scipy import stats

import cumulon as cm
from cumulon.optimizer.markets import find_market
from cumulon.optimizer.markets.history import read_history
from tests.support import price_records, write_history

RECORDS = price_records([0, 1.5, 4], [0.02, 0.03, 0.025])


def sample(market, hours, count=20_000, steps=50):
    return market.sample(np.linspace(0, hours, steps + 1), count, np.random.default_rng(0))


@pytest.mark.parametrize("steps", [1, 50])
def test_ec2_2014_has_the_papers_one_figure_at_any_resolution(steps):
    paths = sample(find_market("ec2-2014"), 2, steps=steps)
    assert (paths.peak.max(axis=0) > 0.20).mean() == pytest.approx(0.68, abs=0.01)
    assert paths.mean.min() == 0.02
    assert (paths.mean <= paths.peak * (1 + 1e-12)).all()


def test_ec2_2014_has_levy_hit_times():
    market = find_market("ec2-2014")
    hit_by = np.maximum.accumulate(sample(market, 10).peak > 0.10).mean(axis=1)
    levy = stats.levy(scale=(np.log(5) / market.volatility_per_root_hour) ** 2)
    np.testing.assert_allclose(hit_by, levy.cdf(np.linspace(0, 10, 51)[1:]), atol=0.012)


def test_a_fitted_market_recovers_the_rate_and_the_cost_of_poisson_spikes(tmp_path):
    rng = np.random.default_rng(0)
    spells = np.column_stack([rng.exponential(20, 2000) + 0.01, np.full(2000, 0.5)]).ravel()
    hours, prices = np.append(0, spells.cumsum()), [0.02, 1.0] * 2000 + [0.02]
    market = find_market(write_history(tmp_path / "h.json", price_records(hours, prices)))
    assert market.spikes == 2000
    # One interval: a spike must show in the peak although it is over by the end.
    paths = sample(market, 10, steps=1)
    assert (paths.peak > 0.5).mean() == pytest.approx(1 - np.exp(-10 / 20), abs=0.02)
    assert sample(market, 400, 2000).mean.mean() == pytest.approx(
        (20 * 0.02 + 0.5) / 20.5, rel=0.04
    )


def test_calm_moves_depend_on_the_current_price(tmp_path):
    ramp = [0.020, 0.022, 0.024, 0.026]
    records = price_records(range(400), ramp * 100)
    peaks = sample(find_market(write_history(tmp_path / "h.json", records)), 2, 500, 2).peak
    assert [set(row) for row in peaks] == [{0.026}, {0.022}]


def test_a_history_that_ends_in_a_spike_starts_in_one(tmp_path):
    records = price_records([0, 50, 51, 100], [0.02, 0.9, 0.02, 1.0])
    market = find_market(write_history(tmp_path / "h.json", records))
    assert market.start_price == 1.0
    assert set(sample(market, 1, 100).peak[0]) == {1.0}


def test_the_real_history_is_hit_as_often_as_its_own_windows_were(shared):
    path = shared / "prices" / "r3.large_us-east-1a_2016.json.gz"
    history, bid, window = read_history(path), 0.2, 4
    grid = np.arange(0, history.hours[-1], 1 / 60)
    over = history.prices[np.searchsorted(history.hours, grid, "right") - 1] > bid
    windows = np.lib.stride_tricks.sliding_window_view(over, window * 60)
    observed = windows[~windows[:, 0]].any(axis=1).mean()
    simulated = (sample(find_market(path), window).peak.max(axis=0) > bid).mean()
    assert simulated == pytest.approx(observed, rel=0.35)


def respell(change):
    return [{**record, **change(record)} for record in RECORDS]


@pytest.mark.parametrize(
    ("records", "encoding"),
    [
        (RECORDS, "utf-16"),
        (RECORDS, "utf-8-sig"),
        (RECORDS[::-1] + RECORDS, "utf-8"),
        ([{key.lower(): value for key, value in r.items()} for r in RECORDS], "utf-8"),
        (respell(lambda r: {"SpotPrice": float(r["SpotPrice"])}), "utf-8"),
        (respell(lambda r: {"Timestamp": r["Timestamp"].replace(".000Z", "+00:00")}), "utf-8"),
        (respell(lambda r: {"Timestamp": r["Timestamp"][:19].replace("T", " ")}), "utf-8"),
    ],
)
def test_a_history_as_users_save_it(records, encoding, tmp_path):
    content = json.dumps({"SpotPriceHistory": records, "NextToken": ""}).encode(encoding)
    (tmp_path / "h.json").write_bytes(content)
    (tmp_path / "h.json.gz").write_bytes(gzip.compress(content))
    for name in ("h.json", "h.json.gz"):
        history = read_history(tmp_path / name)
        assert history.hours.tolist() == [0, 1.5, 4]
        assert history.prices.tolist() == [0.02, 0.03, 0.025]


def test_several_series_are_listed_and_one_can_be_chosen(tmp_path):
    path = write_history(tmp_path / "h.json", RECORDS + price_records([0, 1], [1, 2], "us-east-1b"))
    with pytest.raises(ValueError, match=r"2 series.*--series.*us-east-1a.*us-east-1b"):
        read_history(path)
    with pytest.raises(ValueError, match="no series matching 'eu-west-1a'"):
        read_history(path, "eu-west-1a")
    assert read_history(path, "US-EAST-1B, c1.medium").prices.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([], "no records"),
        ({}, "no SpotPriceHistory list"),
        (RECORDS[:1], "single record"),
        (price_records([0, 0.01], [1, 2]), "less than an hour"),
        ([*RECORDS, 7], "record 4: it has no Timestamp"),
        (respell(lambda r: {"SpotPrice": "-1"}), "record 1: .*positive"),
        (respell(lambda r: {"SpotPrice": "nan"}), "record 1: .*positive"),
        (respell(lambda r: {"SpotPrice": "0,02"}), "record 1: .*'0,02'"),
        (respell(lambda r: {"Timestamp": "01/02/2016"}), "record 1: .*01/02/2016"),
    ],
)
def test_a_bad_history_is_refused_with_its_cause(records, cause, tmp_path):
    with pytest.raises(cm.CumulonError, match=rf"h\.json.*{cause}"):
        find_market(write_history(tmp_path / "h.json", records))
