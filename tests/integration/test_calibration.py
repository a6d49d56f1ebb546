import json
from dataclasses import astuple, replace
from pathlib import Path

import pytest

import cumulon as cm
from cumulon.api import calibrate, calibration_fit
from cumulon.plans.resources import KernelCosts
from cumulon.runtime.host import local_machine
from cumulon.tiles.io.remote_folder import RemoteFolder
from tests.support.helpers import assert_pinned_keys

PROGRAM = """
import cumulon as cm

A = cm.placeholder((20_000, 20_000))
program = cm.Program(Y=A @ A)
"""


@pytest.mark.broad
def test_a_calibrated_profile_is_saved_and_plans_say_that_it_was_measured(
    cli, monkeypatch, s3_proxy
):
    monkeypatch.setattr(calibrate, "OBJECT_BYTES", 2**16)
    monkeypatch.setattr(calibrate, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(calibrate, "MOVED_EDGE", 2 * calibrate.MOVED_TILE)
    monkeypatch.setattr(calibrate, "LINK_ROUNDS", 1)
    costs = KernelCosts(0.3, 1.5, exp_passes=6, scalar_passes=3, scattered_passes=4)
    known = replace(local_machine(1, 2**33), sparse_flops_per_second=7e8, kernel_costs=costs)
    fits = []

    def fit_a_known_machine_too(estimate, predict, seconds):
        fits.append(calibration_fit.fit_rates(known, predict, predict(known), prior_weight=0))
        return calibration_fit.fit_rates(estimate, predict, seconds)

    monkeypatch.setattr(calibrate, "fit_rates", fit_a_known_machine_too)
    url, s3_proxy.latency_seconds = s3_proxy.new_bucket(), 0.02
    flags = ("--slots", 1, "--name", "mine", "--store", url)
    done = cli("calibrate", *flags, "--out", "mine.json", "--json")
    assert (done.status, done.err) == (0, "")
    assert_pinned_keys("calibrate", json.loads(done.out))
    (found,) = fits
    for name in (*calibration_fit.USUAL_CORE_RATES, *calibration_fit.USUAL_OVERHEADS):
        assert getattr(found, name) == pytest.approx(getattr(known, name), rel=1e-3)
    assert astuple(found.kernel_costs) == pytest.approx(astuple(costs), rel=1e-3)

    machine = cm.Machine.load("mine.json")
    assert (machine.name, machine.slots, machine.is_measured) == ("mine", 1, True)
    # A busy computer can only make the bucket seem slower than the proxy does.
    assert machine.bucket.latency_seconds >= 0.02
    assert machine.bucket.node_bytes_per_second <= 16 * 2**16 / 0.02
    assert s3_proxy.total("PUT").bytes_written == 16 * 2**16
    assert not RemoteFolder(url).listing()
    flags = ("--market", "ec2-2014", "--primary", 3, "--max-transient", 2, "--simulations", 200)
    Path("p.py").write_text(PROGRAM)
    answer = json.loads(cli("plan", "p.py", "--machine", "mine.json", *flags, "--json").out)
    assert answer["profile"] == "measured"
    assert any("price of $0.05 an hour is assumed" in text for text in answer["warnings"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--out", "."), "it is a folder"),
        (("--out", "a.json", "--slots", 0), "slots"),
        (("--out", "a.json", "--store", "bucket"), "must be a URL"),
        (("--out", "a.json", "--on-demand-price", -1), "on_demand_price"),
    ],
)
def test_bad_flags_are_refused(cli, flags, message):
    done = cli("calibrate", *flags)
    assert done.status == 2
    assert message in done.err
