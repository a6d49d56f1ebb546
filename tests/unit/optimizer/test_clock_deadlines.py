import time
from datetime import UTC, datetime, timedelta

import pytest

import cumulon as cm
from cumulon.optimizer.durations import parse_deadline
from tests.unit.optimizer.support import FlatMarket, plan_small

NOW = datetime(2027, 3, 13, 12)


@pytest.fixture
def new_york():
    """Its clocks go forward in the night after `NOW`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("new_york")
@pytest.mark.parametrize(
    "deadline",
    [
        "tomorrow 9:00",
        " Tomorrow at 9am",
        "2027-03-14 09:00",
        "2027-3-14, 9:00 AM",
        "2027-03-14T09:00:00",
        "2027-03-14T13:00Z",
        "2027-03-14 14:00+01:00",
        datetime(2027, 3, 14, 9),
    ],
)
def test_a_clock_time_is_local_unless_it_says_otherwise(deadline):
    hours, at = parse_deadline(deadline, NOW)
    assert at == datetime(2027, 3, 14, 13, tzinfo=UTC).timestamp()
    assert hours == pytest.approx(20 - 1 / 6)


@pytest.mark.parametrize(
    ("deadline", "cause"),
    [
        ("today 11:59", "has passed"),
        ("2127-01-01 9:00", "ten years"),
        *((vague, "a day with a clock time") for vague in ("9:00", "tomorrow", "2027-04-01")),
        *((wrong, "a day with a clock time") for wrong in ("2027-02-30 9:00", "today 25:00")),
        ("04/05/2027 9:00", "a day with a clock time"),
    ],
)
def test_a_clock_time_that_is_vague_or_past_is_refused(deadline, cause):
    with pytest.raises(cm.CumulonError, match=cause):
        parse_deadline(deadline, NOW)


def test_a_saved_plan_keeps_the_instant_and_refuses_to_start_too_late(tmp_path):
    instant = datetime.now() + timedelta(hours=10)
    advice = plan_small(FlatMarket(5), deadline=instant, max_transient=1, simulations=100)
    advice.plan.save(tmp_path / "plan.json")
    plan, at = cm.Plan.load(tmp_path / "plan.json"), instant.timestamp()
    assert plan.hours_to_deadline(at - 7200) == 2
    latest = at - 3600 * advice.baseline.hours
    plan.require_time_left(latest - 1)
    for now, cause in ((latest + 1, "the run may need 1.5 h"), (at + 1, "has passed")):
        with pytest.raises(cm.CumulonError, match=cause):
            plan.require_time_left(now)
