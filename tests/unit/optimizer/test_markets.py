import numpy as np
import pytest
from scipy import stats

from cumulon.optimizer.markets.fitted import FittedMarket
from cumulon.optimizer.markets.histories import read_history
from cumulon.optimizer.markets.histories.evidence import History
from cumulon.optimizer.markets.recording import Recording
from tests.support.helpers import price_records, write_history
from tests.unit.optimizer.support import find_market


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
    assert market.recording.losses == 2000
    # One interval: a spike must show in the peak although it is over by the end.
    paths = sample(market, 10, steps=1)
    assert (paths.peak > 0.5).mean() == pytest.approx(1 - np.exp(-10 / 20), abs=0.02)
    assert sample(market, 400, 2000).mean.mean() == pytest.approx(
        (20 * 0.02 + 0.5) / 20.5, rel=0.04
    )


def fitted(tmp_path, hours, prices):
    return find_market(write_history(tmp_path / "h.json", price_records(hours, prices)))


def chance_of_a_hit(market, hours, bid=0.5):
    return (sample(market, hours, 5000, 10).peak.max(axis=0) > bid).mean()


def test_calm_moves_depend_on_the_current_price(tmp_path):
    market = fitted(tmp_path, range(4000), [0.020, 0.028, 0.038, 0.012] * 1000)
    assert np.median(sample(market, 3, 500, 3).peak, axis=1).tolist() == [0.02, 0.028, 0.038]


def test_a_history_that_ends_in_a_spike_starts_in_one(tmp_path):
    market = fitted(tmp_path, [0, 50, 51, 100], [0.02, 0.9, 0.02, 1.0])
    assert market.start_price == 1.0
    assert sample(market, 1, 100).peak[0].min() == pytest.approx(1)


def test_a_recent_spike_foretells_another_where_spikes_come_in_clusters(tmp_path):
    starts = (100 * np.arange(20)[:, None] + 50 + 2 * np.arange(5)).ravel()
    hours, prices = [0, *np.add.outer(starts, [0, 0.5]).ravel()], [0.02, *[1, 0.02] * 100]
    within = fitted(tmp_path, hours[:-4], prices[:-4])
    long_after = fitted(tmp_path, [*hours, 1990], [*prices, 0.02])
    assert chance_of_a_hit(within, 2) > 0.4 > 0.1 > chance_of_a_hit(long_after, 2)


def test_a_last_price_that_was_never_seen_before_does_not_hide_the_spikes(tmp_path):
    market = fitted(tmp_path, range(301), [*[0.02, 2] * 150, 0.035])
    assert chance_of_a_hit(market, 3) > 0.95


def test_capacity_that_has_only_just_come_is_not_counted_on():
    market = FittedMarket(History("", [0, 300], 300, counts=[0, 4]), 0.02)
    assert sample(market, 5, 500).capacity.mean() < 0.1


def test_a_cycle_is_drawn_from_days_that_began_as_today_does(tmp_path):
    path = write_history(tmp_path / "h.json", price_records([0, 1000, 1200], [0.02, 1, 1]))
    assert chance_of_a_hit(find_market(path, cycle="daily"), 2) > 0.9


def test_the_recent_regime_counts_for_more_but_the_old_one_may_return(tmp_path):
    spiky = np.arange(0, 500, 0.5), [0.02, 0.02, 0.02, 1] * 250
    market = fitted(tmp_path, [*spiky[0], 500, 1000], [*spiky[1], 0.02, 0.02])
    assert 0.01 < chance_of_a_hit(market, 20) < 0.1


@pytest.mark.parametrize("hours", [10, 200])
def test_a_history_without_a_spike_still_has_a_risk_that_falls_with_its_length(hours, tmp_path):
    market = fitted(tmp_path, [0, hours], [0.02, 0.02])
    assert chance_of_a_hit(market, 10) == pytest.approx(10 / (hours + 10), abs=0.015)


def test_the_tape_agrees_with_reading_the_history_instant_by_instant():
    rng = np.random.default_rng(0)
    prices, counts = rng.integers(1, 4, 37) / 10, rng.integers(0, 3, 37)
    recording = Recording(History("", list(range(37)), 37, prices.tolist(), counts.tolist()))
    starts, stops = np.array([(a, b) for a in range(74) for b in range(a + 1, 75)]).T
    for a, b, *found in zip(starts, stops, *recording.between(starts / 2, stops / 2), strict=True):
        at = np.arange(a, b) // 2
        assert found == pytest.approx(
            [prices[at].sum() / 2, prices[at].max(), counts[at].min() / 2]
        )


def test_reclaims_come_at_the_users_rate_in_parts_and_capacity_returns():
    market = find_market("aws", spot_price=0.1, interruptions_per_hour=0.2, capacity_wait="1h")
    assert sample(market, 3, steps=1).capacity.mean() == pytest.approx(np.exp(-0.6), abs=0.01)
    late = sample(market, 30, 2000, 600).capacity[300:]
    assert late.mean() == pytest.approx(5 / 6, abs=0.02)
    assert set(np.unique(late)) == {0, 0.25, 0.5, 0.75, 1}


def test_no_node_outlives_the_cap():
    market = find_market("gcp", spot_price=0.1, interruptions_per_hour=0, max_lifetime="24h")
    assert sample(market, 25, 10, 10).capacity.max(axis=1).tolist() == [1] * 9 + [0]


def test_censored_lifetimes_give_the_true_hazard_by_age(tmp_path):
    rng, law = np.random.default_rng(0), stats.weibull_min(0.6, scale=10)
    lives, stops = law.rvs(4000, random_state=rng), rng.uniform(0, 30, 4000)
    rows = (f"{min(life, stop)},{life < stop}" for life, stop in zip(lives, stops, strict=True))
    (tmp_path / "l.csv").write_text("\n".join(["hours,preempted", *rows]))
    market = find_market(tmp_path / "l.csv", spot_price=0.1)
    for age in (0.5, 5, 20):
        assert sample(market, age, steps=1).capacity.mean() == pytest.approx(law.sf(age), abs=0.025)
    both = find_market(tmp_path / "l.csv", spot_price=0.1, interruptions_per_hour=0.1)
    lasting = sample(both, 5, steps=1).capacity.mean()
    assert lasting == pytest.approx(law.sf(5) * np.exp(-0.5), abs=0.025)


def test_the_real_history_is_hit_as_often_as_its_own_recent_windows_were(shared):
    history, window = (
        read_history(shared / "availability" / "aws_p3.2xlarge_us-west-2b_1node.json"),
        37,
    )
    hit = ~np.lib.stride_tricks.sliding_window_view(np.array(history.counts) > 0, window).all(
        axis=1
    )
    observed = np.average(hit, weights=np.geomspace(1 / 8, 1, len(hit)))
    paths = sample(FittedMarket(history, 1, any_time=True), window * 195 / 3600, steps=4)
    assert (paths.capacity.min(axis=0) == 0).mean() == pytest.approx(observed, abs=0.02)
