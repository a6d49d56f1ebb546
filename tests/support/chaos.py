"""Seeded fault schedules, simulated and real. Every run must end, with the bits of a calm one."""

import os
import random
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.plans.physical.store_policy import IO_POLICIES
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.runtime.scheduler.config import Timing
from tests.support import preloaded
from tests.support.chaos_driver import BATCH_SECONDS, EVENTS, damage_tile_files, plan_for, program
from tests.support.processes import processes_left
from tests.support.s3_proxy import S3Proxy
from tests.support.simulator import Fault, Simulator

HANG_SECONDS = 150
_ROOT = str(Path(__file__).parents[2])
"""The workers import the driver's profile from here."""
_COUNTED = "hits", "tiles_recomputed", "tasks_rerun", "tiles_saved", "batches"
_KINDS: list[Any] = ["kill"] * 4 + ["freeze", "slow", "damage", "join", "join", "notice", "notice"]


@cache
def calm_run() -> tuple[cm.Program, cm.Plan, dict[str, bytes]]:
    job = program()
    plan = plan_for(job)
    return job, plan, {name: array.tobytes() for name, array in cm.run(job, plan=plan).items()}


def simulated(seed: int) -> Counter[str]:
    """Up to eight faults, often in bursts, so that they land in a recovery."""
    rng, (job, plan, expected) = random.Random(seed), calm_run()
    uses_bucket = rng.random() < 0.4
    primary, transient = rng.randint(1, 3), rng.randint(0, 4)
    if uses_bucket:
        primary, transient = rng.choice([0, 0, 1]), rng.randint(1, 4)
    faults: dict[int, list[Fault]] = {}
    moment = 0
    for _ in range(rng.randint(1, 8)):
        moment = moment + rng.randrange(6) if rng.random() < 0.5 else rng.randrange(EVENTS + 20)
        kind, letter = rng.choice(_KINDS), rng.choice("ptt")
        count = primary if letter == "p" else transient
        node = f"{letter}{count + rng.randrange(3) if kind == 'join' else rng.randrange(count + 1)}"
        faults.setdefault(moment, []).append(Fault(kind, node))
    # It comes only if no node is left.
    faults[10**9] = [Fault("join", "t99")]
    cluster = Simulator(primary, transient, rng.randint(1, 2), seed, faults)
    policy = rng.choice([*IO_POLICIES, *[None] * 8])
    options = {"io_policy": policy, "storage_primaries": rng.random() < 0.1}
    try:
        with TemporaryDirectory(prefix="chaos-") as name:
            cluster.workdir = Path(name) if uses_bucket or rng.random() < 0.2 else None
            options = {"store": "bucket"} if uses_bucket else options
            timing = Timing(batch_seconds=rng.choice(BATCH_SECONDS))
            save = SaveOptions(workdir=cluster.workdir)
            result = run_with(job, cluster, RunOptions(plan, save=save, timing=timing, **options))
            files_left = len(list(Path(name).iterdir()))
    except Exception as error:
        return Counter({f"FAILED {seed}: {error!r}": 1})
    found = Counter({key: result.stats[key] for key in _COUNTED})
    found[f"FAILED {seed}: other bits"] += expected != {n: a.tobytes() for n, a in result.items()}
    found["with a bucket"], found[f"FAILED {seed}: files left"] = uses_bucket, files_left
    found[f"FAILED {seed}: tiles left"] += any(getattr(a, "runs") for a in cluster.agents.values())  # noqa: B009
    return +found


def real(seed: int) -> Counter[str]:
    """A driver that is killed is followed by another, which resumes on a cluster of its own.

    For every fourth seed the work directory is on a mock S3 that refuses or breaks some requests.
    """
    found: Counter[str] = Counter()
    with TemporaryDirectory(prefix="chaos-") as name, _faulty_bucket(seed) as (environment, keys):
        folder, status, attempt = Path(name), -signal.SIGKILL.value, 0
        (scratch := folder / "tmp").mkdir()
        while status == -signal.SIGKILL:
            command = [
                *preloaded.python(),
                "-m",
                "tests.support.chaos_driver",
                name,
                str(seed),
                str(attempt),
            ]
            try:
                driver = subprocess.run(
                    command,
                    env=os.environ | environment | {"TMPDIR": str(scratch), "PYTHONPATH": _ROOT},
                    capture_output=True,
                    text=True,
                    timeout=HANG_SECONDS,
                )
            except subprocess.TimeoutExpired:
                return Counter({f"FAILED {seed}: hang": 1})
            status, attempt = driver.returncode, attempt + 1
            found.update(driver.stdout.splitlines())
            found[f"FAILED {seed}: process left"] += processes_left(scratch, HANG_SECONDS)
            if seed % 2:
                damage_tile_files(folder / "work", random.Random(seed))
        if status:
            return found + Counter({f"FAILED {seed}: {driver.stderr[-300:]}": 1})
        saved = {path.stem: np.load(path).tobytes() for path in (folder / "out").glob("*.npy")}
        found[f"FAILED {seed}: other bits"] += saved != calm_run()[2]
        left = [path for path in folder.glob("*/*") if path.stem not in saved]
        left += keys()
        found[f"FAILED {seed}: files left {left}"] += bool(left)
        found["on S3"] += bool(environment)
    return +found


@contextmanager
def _faulty_bucket(seed: int) -> Iterator[tuple[dict[str, str], Callable[[], list[Any]]]]:
    """The driver's environment, and a function that lists the bucket."""
    if seed % 4 != 2:
        yield {}, list
        return
    rng = random.Random(seed)
    with closing(S3Proxy()) as proxy:
        url = proxy.new_bucket()
        for action in rng.choices(["slow down", "error", "cut request", "cut response"], k=6):
            proxy.inject(action, rng.choice(["PUT", "GET"]), "arrow", skip=rng.randrange(8))
        yield proxy.environment | {"CHAOS_WORKDIR": url}, partial(proxy.keys_in, url)
