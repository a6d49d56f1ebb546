"""What a plan says of its requests, bytes and disk, against a real run between buckets."""

import pytest

from cumulon.tiles.io.lease import Lease
from experiments._support.bucket_runs import BUCKET_CASES, forecast_and_run
from tests.support.settings import pass_to_every


@pytest.mark.parametrize("name", BUCKET_CASES)
@pytest.mark.slow
def test_the_forecast_is_within_a_tenth_of_what_the_bucket_counts(name, monkeypatch):
    # Renewals go by the clock, and this run is not paced.
    pass_to_every(monkeypatch, Lease, renew_seconds=3600, expiry_seconds=7200)
    figures = forecast_and_run(BUCKET_CASES[name], is_paced=False)
    for key in ("requests", "bytes_from_store", "bytes_to_store"):
        predicted, counted = figures[key]
        assert predicted == pytest.approx(counted, rel=0.1), key
    allowed_bytes, disk_bytes = figures["disk_bytes"]
    assert disk_bytes <= allowed_bytes + 2**20
