import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl

import numpy as np
import pytest
from matplotlib.image import imread

from tests.support.helpers import ROOT, assert_pinned_keys, price_page, price_records, write_history

RECORDS = price_records([0, 100, 101, 400], [0.02, 0.9, 0.03, 0.02])
PLANNING = [ROOT / "examples" / "rsvd_paper.py", "--machine", "c1.medium", "--primary", 3, "--json"]
PLANNING += ["--max-transient", 2, "--simulations", 100]


def test_show_gives_figures_and_a_plot_whatever_the_series_is_called(cli, tmp_path):
    write_history(tmp_path / "h.json", [r | {"InstanceType": r"$\x$ [/b]"} for r in RECORDS])
    facts = json.loads(cli("market", "show", "h.json", "--json").out)
    keys = "kind", "hours", "records", "price_min", "price_max", "spikes"
    assert [facts[key] for key in keys] == ["price", 400, 4, 0.02, 0.9, 1]
    assert_pinned_keys("market show, prices", facts)
    assert not (tmp_path / "market.png").exists()
    assert r"$\x$ [/b]" in cli("market", "show", "h.json").out
    assert imread(tmp_path / "market.png").shape[1] > 1000


@pytest.mark.parametrize(
    ("kind", "text"),
    [("counts", "hours,count\n0,4\n5,2\n9,4"), ("lifetimes", "hours,preempted\n3,1\n5,0")],
)
def test_the_keys_of_show_are_the_pinned_ones(kind, text, cli, tmp_path):
    (tmp_path / "h.csv").write_text(text)
    facts = json.loads(cli("market", "show", "h.csv", "--json").out)
    assert_pinned_keys(f"market show, {kind}", facts)


@pytest.mark.slow
def test_a_saved_model_plans_as_its_history_and_terms_do(cli, tmp_path):
    write_history(tmp_path / "h.json", RECORDS)
    terms = ["--interruptions-per-hour", 0.1, "--boot-time", "10m"]
    fitted = cli("market", "fit", "h.json", *terms, "--out", "model.json", "--json")
    assert_pinned_keys("market fit", json.loads(fitted.out))
    assert cli("market", "fit", "h.json", "--out", "./h.json").status == 2
    direct, saved = (
        json.loads(cli("plan", *PLANNING, "--market", *market).out)["recommendation"]
        for market in (["h.json", *terms], ["model.json"])
    )
    assert direct == saved
    assert saved["p_hit"] > 0.3


def test_the_model_of_format_version_1_opens(cli):
    facts = json.loads(cli("market", "show", ROOT / "tests/fixtures/market-v1.json", "--json").out)
    assert (facts["series"], facts["hours"], facts["price_max"]) == (
        "c1.medium,us-east-1a",
        400,
        0.9,
    )


def test_the_model_of_format_version_2_opens_and_can_be_narrowed(cli):
    show = "market", "show", ROOT / "tests/fixtures/market-v2.json", "--json"
    pools = json.loads(cli(*show).out)["pools"]
    assert [(each["zone"], each["machine"], each["availability"]) for each in pools] == [
        ("us-east-1a", "c1.medium", 0.8),
        ("us-east-1b", "c1.medium", 0.7),
    ]
    assert json.loads(cli(*show, "--series", "us-east-1b").out)["pools"] == pools[1:]


@pytest.fixture
def zones(tmp_path):
    """Both are down from hour 4 to hour 6, and the second until hour 7."""
    (folder := tmp_path / "zones").mkdir()
    for zone, back in (("a", 6), ("b", 7)):
        text = f"hours,count\n0,4\n4,0\n{back},4\n10,4\n"
        (folder / f"c1.medium_us-east-1{zone}.csv").write_text(text)
    return sorted(f"zones/{file.name}" for file in folder.iterdir())


def test_show_gives_a_row_and_a_strip_for_each_pool(cli, zones, tmp_path):
    facts = json.loads(cli("market", "show", "zones", "--json").out)
    assert_pinned_keys("market show, pools", facts)
    hourly = [[1, 1, 1, 1, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0, 1, 1, 1]]
    assert facts["correlation"] == pytest.approx(np.corrcoef(hourly)[0, 1])
    assert (facts["any_up_share"], facts["availability"], facts["losses"]) == (0.8, 0.75, 2)
    for paths in (zones, [",".join(zones)]):
        assert json.loads(cli("market", "show", *paths, "--json").out) == facts
    text = " ".join(cli("market", "show", "zones").out.split())
    assert "us-east-1b c1.medium 70.0% 4 1" in text
    assert "had nodes for 80.0% of the time" in text
    assert "outages is 0.76" in text
    assert imread(tmp_path / "market.png").shape[1] > 1000


def test_show_plots_the_pools_of_a_price_history(cli, tmp_path):
    odd = [each | {"InstanceType": r"$\x$ [/b]"} for each in price_records([0], [0.05])]
    write_history(tmp_path / "h.json", RECORDS + odd)
    text = " ".join(cli("market", "show", "h.json", "--out", "h.svg").out.split())
    assert r"us-east-1a $\x$ [/b] $0.05" in text
    assert "Too few pools have spikes" in text
    assert "$0.02 to $0.90" in (tmp_path / "h.svg").read_text().replace("\\", "")


def test_fit_saves_pools_but_not_among_them(cli, zones):
    assert "where each file is a pool" in cli("market", "fit", "zones", "--out", "zones/m.json").err
    fitted = cli("market", "fit", *zones, "--spot-price", 0.03, "--out", "m.json")
    assert "correlation of 0.76" in fitted.out
    saved, direct = (cli("market", "show", path, "--json").out for path in ("m.json", "zones"))
    assert saved == direct


def test_the_market_flag_takes_several_files(cli, zones, tmp_path):
    (tmp_path / "a,b.csv").write_text("")
    for flags, message in [
        (["--market", zones[0], "--market", zones[0]], "two files for the pool"),
        (["--market", f"{zones[0]}, missing.csv"], "the history missing.csv does not exist"),
        (["--market", "a,b.csv"], "the history a,b.csv is empty"),
    ]:
        assert message in cli("plan", *PLANNING, *flags).err


def test_backtest_prints_promised_beside_observed(cli, tmp_path):
    write_history(tmp_path / "h.json", RECORDS)
    arguments = ["backtest", *PLANNING, "--market", "h.json", "--runs", 9, "--folds", 1]
    facts = json.loads(cli(*arguments).out)
    assert (facts["runs"], facts["deadline_misses"]) == (9, 0)
    # The paper's baseline, with start-up, loading, saving, disks and addresses on top.
    assert 1.07 * 5.09 < facts["baseline_cost"] < 1.1 * 5.09
    assert_pinned_keys("backtest", facts)
    arguments.remove("--json")
    assert f"and cost ${facts['observed']['mean_cost']:.2f}" in cli(*arguments).out


def refusal(status, code):
    error = f"<Error><Code>{code}</Code><Message>No.</Message></Error>"
    return status, f"<Response><Errors>{error}</Errors></Response>"


@pytest.fixture
def ec2(monkeypatch):
    """A stand-in on loopback. It gives the replies in `ec2.replies`, and notes each query."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"])).decode()
            server.queries.append(dict(parse_qsl(query)))
            status, text = server.replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.queries, server.replies = [], []
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


FETCH = ["market", "fetch", "--instance-type", "c1.medium", "--out", "h.json.gz"]


def test_fetch_pages_through_throttling_and_saves_a_history(cli, ec2):
    throttled = refusal(503, "RequestLimitExceeded")
    ec2.replies += [
        price_page(RECORDS[:2], "a"),
        throttled,
        price_page([], "b"),
        price_page(RECORDS[2:], ""),
    ]
    assert_pinned_keys(
        "market fetch", json.loads(cli(*FETCH, "--zone", "us-east-1a", "--json").out)
    )
    assert [query.get("NextToken") for query in ec2.queries] == [None, "a", "a", "b"]
    assert {"c1.medium", "us-east-1a", "Linux/UNIX"} < set(ec2.queries[0].values())
    facts = json.loads(cli("market", "show", "h.json.gz", "--json").out)
    assert (facts["records"], facts["hours"]) == (4, 400)


@pytest.mark.parametrize(
    ("replies", "flags", "status", "message"),
    [
        (
            [price_page(RECORDS, "a"), refusal(403, "UnauthorizedOperation")],
            ["--region", "us-east-1"],
            1,
            "Unauthorized",
        ),
        ([price_page([], "")], ["--region", "us-east-1"], 2, "no Linux/UNIX prices for c1.medium"),
        ([], [], 2, "--region"),
        ([], ["--region", "us-east-1", "--days", 400], 2, "EC2 keeps 90"),
    ],
)
def test_a_fetch_that_fails_keeps_the_old_file(cli, ec2, replies, flags, status, message, tmp_path):
    ec2.replies += replies
    (tmp_path / "h.json.gz").write_text("old")
    done = cli(*FETCH, *flags)
    assert (done.status, message in done.err) == (status, True)
    assert (tmp_path / "h.json.gz").read_text() == "old"


def test_without_boto3_the_extra_is_named(cli, ec2, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert "cumulon[aws]" in cli(*FETCH).err
