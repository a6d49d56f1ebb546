"""Over random programs and markets: the frontier is true, and a figure is the same everywhere."""

import json
import random
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

import cumulon as cm
from tests.support.marks import slow_except
from tests.support.report_text import ReportText

pytestmark = pytest.mark.usefixtures("blank_charts")

FORMULAS = "A @ B", "A @ B @ A.T @ B", "cm.tanh(A @ B) @ B + A", "(A.T @ A) @ (B @ B)"
OLD = "--market ec2-2014 --machine c1.medium"
MARKETS = (
    f"{OLD} --primary 3 --one-bid",
    "--machine c7g.large --interruptions-per-hour 1",
    f"{OLD} --primary 2",
    "--machine c7g.large --primary 2 --zones a",
    "--machine m7i.large --deadline 2h --interruptions-per-hour 0.5",
    f"{OLD} --deadline 4h",
    "--machine c7g.large --spot-price 1",
    f"{OLD} --primary 1 --one-bid --billing hourly",
    "--market gcp --machine c7g.large --spot-price 0.02",
    f"{OLD} --primary 0",
)
QUICK_SEEDS = (0,)
HOURS = {"s": 1 / 3600, "min": 1 / 60, "h": 1}


def random_request(seed):
    rng = random.Random(seed)
    size = rng.randrange(15_000, 30_000, 1000)
    Path("my model.py").write_text(
        f"import cumulon as cm\nA, B = (cm.placeholder(({size}, {size})) for _ in 'AB')\n"
        f"program = cm.Program(Y={rng.choice(FORMULAS)})"
    )
    terms = {
        "--delta": rng.choice([0, 0.05, 0.3]),
        "--sigma": rng.choice([0.7, 0.9, 0.97]),
        "--simulations": rng.choice([200, 500]),
        "--max-transient": rng.choice([3, 8, 20]),
        "--seed": seed,
    }
    flags = (str(each) for pair in terms.items() for each in pair)
    return "plan", "my model.py", *MARKETS[seed % len(MARKETS)].split(), *flags


def shows(text, value):
    """Whether `text` is `value`, in dollars, hours or as a chance, rounded to its last digit."""
    if text == "-":
        return value == 0
    pattern = r"([<>]?)\$?([\d,]+)\.?(\d*) ?(%|s|min|h|)(?:, may be late|, late|, too slow)?"
    bound, whole, decimals, unit = re.fullmatch(pattern, text).groups()
    scale = (HOURS | {"%": 0.01, "": 1})[unit]
    number = scale * float(f"{whole.replace(',', '')}.{decimals}0")
    if bound:
        return value < number if bound == "<" else value > number
    places = 1 if unit == "%" else len(decimals)
    return abs(number - value) <= scale * 0.5001 * 10**-places


def assert_shown(rows, records, keys):
    """`keys` has the JSON key for each column that holds a figure."""
    assert len(rows) == len(records)
    for row, record in zip(rows, records, strict=True):
        for column, key in keys.items():
            assert shows(row[column], record[key]), (row, key, record[key])


def assert_true_frontier(printed, sigma, simulations):
    points, plan = printed["frontier"], printed["recommendation"]
    for low, high in pairwise(points):
        assert low["expected_cost"] < high["expected_cost"]
        assert low["p_within_budget"] < high["p_within_budget"]
    (own,) = (point for point in points if point["is_recommended"])
    assert all(plan[key] == value for key, value in own.items() if key != "is_recommended")
    sure = sigma + 3.1 * (sigma * (1 - sigma) / simulations) ** 0.5
    assert all(point["p_within_budget"] < sure for point in points[: points.index(own)])


def assert_page_shows(page, printed):
    plan, baseline, tables = printed["recommendation"], printed["baseline"], page.tables
    rows = {name: cells for name, *cells in tables["bill"][1:] + tables["risks"][1:]}
    items = {
        "on_demand": "On-demand nodes",
        "spot": "Spot nodes",
        "disks": "Disks",
        "addresses": "Internet addresses",
        "requests": "Bucket requests",
        "storage": "Bucket storage",
        "transfer": "Data transfer",
    }
    for key, name in items.items():
        assert all(map(shows, rows.get(name, "--"), (baseline["bill"][key], plan["bill"][key])))
    assert shows(rows["Expected total cost"][0], baseline["cost"])
    assert shows(rows["Expected time"][0], baseline["hours"])
    for name, key in {
        "Expected total cost": "expected_cost",
        "Total cost, mean of the worst 5%": "cost_worst_5",
        "Expected time": "expected_hours",
        "Chance of staying within budget": "p_within_budget",
        "Chance of losing spot nodes": "p_hit",
        "Chance of adding on-demand nodes": "p_reserve",
    }.items():
        assert shows(rows.get(name, "--")[1], plan[key]), name
    for name, key in ("Total cost", "cost_range"), ("Time", "hours_range"):
        ends = rows[f"{name}, in 90% of runs"][1].split(" to ")
        assert shows(ends[0], plan[key][0]) and shows(ends[-1], plan[key][1])
    cost, time = rows["Expected total cost"][1], rows["Expected time"][1]
    assert f"Plan for my model.py One run should cost {cost} and take {time}." in page.text
    assert shows(re.search(r"baseline plus \S+ or (\S+),", page.text)[1], printed["budget"])
    assert printed["command"] in page.text

    keys = {2: "expected_cost", 3: "expected_hours", 4: "p_within_budget"}
    assert_shown(tables["alternatives"][1:], printed["alternatives"], keys)
    assert tables["alternatives"][1][4] == rows["Chance of staying within budget"][0]
    keys = {1: "baseline_cost", 2: "expected_cost", 3: "p_within_budget", 5: "best_expected_cost"}
    assert_shown(tables["what-ifs"][1:], printed["sensitivity"], keys)
    if len(printed["frontier"]) > 1:
        keys = "expected_cost", "p_within_budget", "expected_hours", "cost_p95", "cost_worst_5"
        shown = tables["frontier"][1:]
        assert_shown(shown, printed["frontier"], dict(enumerate(keys, 1)))
        assert all(a[1] != b[1] and a[2] != b[2] for a, b in pairwise(shown))
    costs = " ".join(cell for table in tables.values() for row in table for cell in row[1:])
    assert len(set(map(len, re.findall(r"(?<!bid )\$[\d,]+\.(\d+)", costs)))) == 1


def assert_terminal_shows(out, page):
    lines = [" ".join(line.split()).lower().removeprefix("of ") for line in out.splitlines()]
    for table in ("bill", "cluster", "risks", "alternatives", "what-ifs"):
        for row in page.tables[table]:
            assert " ".join(row).strip().lower() in lines


@pytest.mark.parametrize("seed", slow_except(range(40), *QUICK_SEEDS))
def test_no_row_is_dominated_and_no_figure_differs(seed, cli, monkeypatch):
    monkeypatch.setattr("cumulon.optimizer.search.plan_map.SIDE", 3 if seed in QUICK_SEEDS else 7)
    monkeypatch.setattr(cm.Advice, "heatmap", lambda *_: None)
    if seed in QUICK_SEEDS:
        # The three commands share one search. The other seeds check that it repeats.
        optimize, found = cm.optimize, {}
        monkeypatch.setattr(
            cm, "optimize", lambda *a, **k: found.get(0) or found.setdefault(0, optimize(*a, **k))
        )
    request = random_request(seed)
    printed = json.loads(cli(*request, "--out", "plan", "--json").out)
    page = ReportText(Path("plan/report.html"))
    terms = (float(request[request.index(flag) + 1]) for flag in ("--sigma", "--simulations"))
    assert_true_frontier(printed, *terms)
    assert_page_shows(page, printed)
    assert_terminal_shows(cli(*request).out, page)

    cells = page.data["cells"]["cells"]
    assert len(cells) == len({c["row"] for c in cells}) * len({c["column"] for c in cells})
    assert not [cell for cell in cells if "the search missed it" in cell["verdict"]]
    plan = printed["recommendation"]
    starred = [cell["figures"] for cell in cells if cell["tag"] == "★"]
    assert len(starred) == bool(plan["transient"])
    keys = {
        "Expected cost": "expected_cost",
        "95% of runs cost at most": "cost_p95",
        "Within budget": "p_within_budget",
        "Expected time": "expected_hours",
        "95% of runs take at most": "hours_p95",
    }
    assert_shown(starred, [plan] * len(starred), keys)

    if not (others := [cell for cell in cells if cell["command"] and cell["tag"] != "★"]):
        return
    cell = random.Random(seed).choice(others)
    picked = json.loads(cli(*shlex.split(cell["command"])[1:], "--json").out)
    assert_shown([cell["figures"]], [picked["recommendation"]], keys)
    assert_page_shows(ReportText(Path("picked/report.html")), picked)
    assert cm.Plan.load("picked/plan.json").transient == int(cell["column"])
    assert (picked["budget"], picked["frontier"]) == (printed["budget"], printed["frontier"])
