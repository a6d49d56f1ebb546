import html
import json
import re
import time
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import psutil

import cumulon as cm
from cumulon.plans.operators.products import Product
from cumulon.plans.physical.layout import Layout, Split
from cumulon.tiles.grid import Tiling

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
_CHOSEN_KEYS = "outputs.", "read_factors.", "symbols.", "sync_every."
# For a script. An untimed read would sleep through a signal that comes just before it.
WAIT_HERE = """
import select, sys

def wait_here(*arguments):
    print("here", flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
"""


class AtOnce:
    """An executor without a thread."""

    def __init__(self, _):
        self.shutdown = lambda: None

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def same_bits(a, b):
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def products_of(job):
    steps = (visit.step for visit in job.visits)
    return [step for step in steps if isinstance(getattr(step.op, "op", None), Product)]


def hand_plan(program, tile, split_for, syncs=(), primary=1, transient=2):
    """A plan with `split_for(job)` as each split, as far as the job's tiles allow."""
    template = program.template
    tiling = Tiling.fixed(template.lengths, tile)
    splits = []
    for job in template.jobs:
        most = (1, 1, 1) if job.on_primary else job.tile_counts(tiling)
        splits.append(Split(*(int(min(pair)) for pair in zip(split_for(job), most, strict=True))))
    layout = Layout(template, tiling, tuple(splits))
    return cm.Plan.of(layout, "test", (primary, transient), None, dict.fromkeys(syncs, 1))


def price_records(hours, prices, zone="us-east-1a"):
    """As EC2 lists them: newest first."""
    start = datetime(2016, 3, 1, tzinfo=UTC)
    return [
        {
            "Timestamp": (start + timedelta(hours=float(hour))).strftime("%Y-%m-%dT%H:%M:%S.000Z"),
            "ProductDescription": "Linux/UNIX",
            "InstanceType": "c1.medium",
            "SpotPrice": f"{price:.6f}",
            "AvailabilityZone": zone,
        }
        for hour, price in zip(hours, prices, strict=True)
    ][::-1]


def write_history(path, records):
    path.write_text(json.dumps({"SpotPriceHistory": records}))
    return path


def random_program(rng, operations=8):
    """A seeded program over every operator, and what NumPy makes of it."""
    lengths = [int(n) for n in rng.choice([1, 2, 5, 7, 11], 3)]

    def source(shape):
        kind = rng.integers(4)
        if kind == 0:
            lazy = cm.random.uniform(-1, 1, shape, seed=int(rng.integers(100)))
            return lazy, np.asarray(lazy.compute())
        if kind == 1 and len(shape) == 2:
            return cm.eye(*shape), np.eye(*shape)
        array = rng.normal(size=shape)
        return cm.asarray(array), array

    def partner(fits, shape):
        found = [pair for pair in pool if fits(pair[1].shape)]
        return found[rng.integers(len(found))] if found and rng.random() < 0.7 else source(shape)

    pool = [source((lengths[0], lengths[1])), source((lengths[2],))]
    for _ in range(operations):
        lazy, array = pool[-1] if rng.random() < 0.6 else pool[rng.integers(len(pool))]
        shape, kind = array.shape, rng.integers(8)
        if kind < 3 and shape:
            other = (shape[-1], rng.choice(lengths))[: 1 + (rng.random() < 0.85)]
            right = partner(lambda s, shape=shape: s[:1] == shape[-1:], other)
            pool.append(
                (lazy @ right[0] / 3, array @ right[1] / 3)
                if kind
                else (lazy @ right[0], array @ right[1])
            )
        elif kind == 3:
            pool.append((lazy.T, array.T))
        elif kind == 4 and len(shape) == 2:
            power = int(rng.integers(4))
            square = np.linalg.matrix_power(array @ array.T, power)
            pool.append((cm.linalg.matrix_power(lazy @ lazy.T, power), square))
        elif kind == 5:
            pool.append((np.tanh(lazy) * 2 - 1, np.tanh(array) * 2 - 1))
        else:
            other = tuple(n if rng.random() < 0.7 else 1 for n in shape)[rng.integers(2) :]
            right = partner(lambda s, shape=shape: s in (shape, shape[1:]), other)
            ufunc = [np.add, np.subtract, np.multiply][rng.integers(3)]
            pool.append((ufunc(right[0], lazy), ufunc(right[1], array)))
    picks = {"last": pool[-1], "other": pool[rng.integers(len(pool))]}
    program = cm.Program(**{name: lazy for name, (lazy, _) in picks.items()})
    return program, {name: array for name, (_, array) in picks.items()}


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8 * scale)


def wait_for_exit(process):
    """An orphan stays a zombie where nothing reaps it."""
    while True:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            process.wait(0.05)
        except psutil.TimeoutExpired:
            continue
        except psutil.NoSuchProcess:
            return


def text_of(page):
    """What a reader sees of a web page, on one line."""
    tags = r"<(script|style).*?</\1>|<[^>]*>"
    return " ".join(html.unescape(re.sub(tags, " ", page, flags=re.DOTALL)).split())


def until(condition):
    """For what another process does in its own time. The tests' time-out guards against a hang."""
    while not (found := condition()):
        time.sleep(0.02)
    return found


def assert_pinned_keys(name, document):
    """Against that line of the fixture. Keys that users choose, such as outputs' names, are not."""

    def paths(value, prefix):
        if isinstance(value, list):
            return {path for item in value for path in paths(item, prefix)}
        if not isinstance(value, dict) or prefix.endswith(_CHOSEN_KEYS):
            return set()
        inner = (paths(item, f"{prefix}{key}.") for key, item in value.items())
        return {prefix + key for key in value}.union(*inner)

    lines = (FIXTURES / "json-keys.txt").read_text().splitlines()
    assert sorted(paths(document, "")) == dict(line.split(": ") for line in lines)[name].split()


def price_page(records, token):
    """EC2's status and answer for them."""
    items = (
        "".join(f"<{k[0].lower()}{k[1:]}>{v}</{k[0].lower()}{k[1:]}>" for k, v in record.items())
        for record in records
    )
    listed = "".join(f"<item>{item}</item>" for item in items)
    body = f"<spotPriceHistorySet>{listed}</spotPriceHistorySet><nextToken>{token}</nextToken>"
    return 200, f"<DescribeSpotPriceHistoryResponse>{body}</DescribeSpotPriceHistoryResponse>"
