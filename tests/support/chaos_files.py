"""Simulated fault schedules for runs from files to files, with little room, a store that goes
down, and drivers that are killed."""

import random
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np

import cumulon as cm
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.storage import live_bytes
from cumulon.runtime.host import local_machine
from cumulon.runtime.scheduler.saving import uploads
from cumulon.tiles.formats import writing
from cumulon.tiles.grid import Tiling
from tests.support.simulator import DriverKilled, Fault, Simulator

ROWS, COLUMNS, TILE = 160, 7, 6
MAX_DRIVERS = 3
_KINDS: list[Any] = ["kill", "kill", "join", "notice"] * 2 + ["freeze", "slow", "damage", "outage"]
_RNG = np.random.default_rng(0)
_X, _W = _RNG.normal(size=(ROWS, COLUMNS)), _RNG.normal(size=(COLUMNS, COLUMNS)) / 5


def _one_pass(X: Any, W: Any, xp: Any) -> dict[str, Any]:
    return {"Y": xp.tanh(X @ W)}


def _scaled(X: Any, W: Any, xp: Any) -> dict[str, Any]:
    G = X.T @ X / ROWS
    return {"G": G, "again": G, "W": W, "total": G.sum(), "Y": xp.tanh(X @ (G @ W))}


def _passes(X: Any, W: Any, xp: Any) -> dict[str, Any]:
    V = _repeated(lambda V: X.T @ xp.tanh(X @ V) / ROWS, W, 3, xp)
    return {"V": V, "Y": X @ V}


def _chain(X: Any, W: Any, xp: Any) -> dict[str, Any]:
    return {"Y": _repeated(lambda Y: xp.tanh(Y @ W + X), xp.tanh(X), 4, xp)}


def _repeated(step: Callable[[Any], Any], state: Any, times: int, xp: Any) -> Any:
    if xp is cm:
        return cm.iterate(step, state, times).state
    for _ in range(times):
        state = step(state)
    return state


def simulated_with_files(seed: int) -> Counter[str]:
    """A run with a plan must give the bits of a calm one, and any run NumPy's values."""
    rng = random.Random(seed)
    with (
        TemporaryDirectory(prefix="chaos-") as name,
        mock.patch.object(writing, "REGION_BYTES", _X.nbytes // rng.choice([1, 5, 12])),
        mock.patch.object(uploads, "PACK_BYTES", _X.nbytes // rng.choice([1, 10])),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "the store is down")
        try:
            return _schedule(rng, Path(name))
        except Exception as error:
            return Counter({f"FAILED {seed}: {error!r}": 1})


def _schedule(rng: random.Random, folder: Path) -> Counter[str]:
    np.save(folder / "X.npy", np.asarray(_X, order=rng.choice(["C", "F"])))
    np.save(folder / "W.npy", _W)
    formula = rng.choice([_one_pass, _scaled, _passes, _chain])
    program = cm.Program(**formula(cm.load(folder / "X.npy"), cm.load(folder / "W.npy"), cm))
    layout = _layout(rng, program)
    syncs = {job.number: 1 for job in program.template.jobs if rng.random() < 0.3}
    plan = cm.Plan.of(layout, "chaos", ClusterSize(0, 2), None, syncs, store="bucket")
    options = {"plan": plan} if rng.random() < 0.7 else {"tile": TILE}
    options |= {"out": folder / "out", "workdir": folder / "work", "resume": True}
    found, result = Counter[str](), None
    while result is None:
        cluster = _cluster(rng, layout, may_kill_driver=found["drivers"] + 1 < MAX_DRIVERS)
        cluster.workdir, found["drivers"] = folder / "work", found["drivers"] + 1
        store = rng.choice(["nodes", "bucket"]) if cluster.size.primary else "bucket"
        with suppress(DriverKilled):
            result = cm.run(program, cluster, store=store, **options)  # type: ignore[arg-type]
    calm = cm.run(program, plan=plan) if "plan" in options else None
    for name, expected in formula(_X, _W, np).items():
        saved = np.load(folder / "out" / f"{name}.npy")
        np.testing.assert_allclose(saved, expected, atol=1e-10)
        assert calm is None or saved.tobytes() == calm[name].tobytes(), "other bits"
    left = {path.name for path in folder.glob("*/*")} - {f"{name}.npy" for name in result}
    assert not left, left
    return found + Counter({key: result.stats[key] for key in ("hits", "resumed", "forced_syncs")})


def _layout(rng: random.Random, program: cm.Program) -> Layout:
    template = program.template
    tiling = Tiling.fixed(template.lengths, TILE)
    wanted = rng.choice([(4, 1, 1), (3, 2, 1), (2, 1, 3)])
    splits = (map(min, job.fixed_split or wanted, job.tile_counts(tiling)) for job in template.jobs)
    return Layout(template, tiling, tuple(Split(*split) for split in splits))


def _cluster(rng: random.Random, layout: Layout, may_kill_driver: bool) -> Simulator:
    primary, transient, slots = rng.choice([0, 0, 1]), rng.randint(1, 3), rng.randint(1, 2)
    faults: dict[int, list[Fault]] = {}
    moment, events = 0, 6 * sum(job.runs + 1 for job in layout.template.jobs)
    for _ in range(rng.randint(1, 10)):
        moment = moment + rng.randrange(6) if rng.random() < 0.5 else rng.randrange(events)
        kind = rng.choice(_KINDS)
        number = transient + rng.randrange(3) if kind == "join" else rng.randrange(transient + 1)
        faults.setdefault(moment, []).append(Fault(kind, f"{rng.choice('pttt')}{number}"))
    if may_kill_driver and rng.random() < 0.5:
        faults.setdefault(rng.randrange(events), []).append(Fault("kill driver"))
    # They come only if the run waits for nodes.
    faults |= {10**9 + number: [Fault("join", f"t{90 + number}")] for number in range(9)}
    cluster = Simulator(primary, transient, slots, rng.randrange(2**32), faults)
    if rng.random() < 0.5:
        cluster.machine = local_machine(slots, slots * _X.nbytes * 0.9)
    if rng.random() < 0.5:
        least_bytes = live_bytes(layout, streamed={0}) + 8 * _W.nbytes
        cluster.store_bytes = least_bytes + _X.nbytes * rng.choice([0.5, 1, 3])
    return cluster
