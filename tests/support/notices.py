"""Programs and hooks for runs that get a preemption notice."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np

import cumulon as cm
from cumulon.plans.physical.layout import Layout, Split, Unrolled
from cumulon.runtime.host import local_machine
from cumulon.runtime.recovery import rescue_order
from cumulon.runtime.recovery.loss_cost import Existing, held_by
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.grid import Tiling
from cumulon.tiles.store.tile_store import TileKey

NODES = 1, 3
TILE = 32
INGRESS_BYTES_PER_SECOND = 150e3
"""So that notices last some seconds, against a poll every half second."""


def chain(steps: int = 8) -> cm.Program:
    """Each band of rows needs only the band before it."""
    rng = np.random.default_rng(0)
    X, W = cm.asarray(rng.normal(size=(16 * TILE, 4 * TILE))), rng.normal(size=(4 * TILE,) * 2) / 11
    for _ in range(steps):
        X = cm.tanh(X @ W)
    return cm.Program(X=X, rewrite=False)


def fork(steps: int = 4) -> cm.Program:
    """Wide results that are cheap to make again, between thin ones that are dear."""
    rng = np.random.default_rng(0)
    A = cm.asarray(rng.normal(size=(16 * TILE, 16 * TILE)) / 23)
    total = X = cm.asarray(rng.normal(size=(16 * TILE, TILE)))
    B, wide = cm.asarray(rng.normal(size=(TILE, 4 * TILE))), {}
    for step in range(steps):
        X = cm.tanh(A @ X)
        wide[f"W{step}"], total = cm.tanh(X @ B), total + X
    return cm.Program(total=total, **wide, rewrite=False)


def plan_by_rows(program: cm.Program) -> cm.Plan:
    """With no sync. The primary node only stores, so the same work is at stake in each run."""
    template = program.template
    tiling = Tiling.fixed(template.lengths, TILE)
    splits = tuple(Split(min(8, job.tile_counts(tiling)[0]), 1, 1) for job in template.jobs)
    plan = cm.Plan.of(Layout(template, tiling, splits), "paced", NODES, None, {})
    profile = replace(
        local_machine(1, 2**30),
        ingress_bytes_per_second=INGRESS_BYTES_PER_SECOND,
        task_seconds=0.04,
    )
    return replace(plan, storage_primaries=True, profiles=(profile,))


@contextmanager
def in_random_order(seed: int) -> Iterator[None]:
    """Of the same deficient tiles."""

    def shuffled(run: Unrolled, safe: Existing, doomed: Existing, _: float) -> list[TileKey]:
        risky = rescue_order.at_risk(run, safe, doomed).items()
        keys = [TileKey(instance, *at) for instance, tiles in risky for at in tiles.tolist()]
        return random.Random(seed).sample(keys, len(keys))

    with patch.object(rescue_order, "best_to_save", shuffled):
        yield


@contextmanager
def after_job(job: int, action: Callable[[float], None]) -> Iterator[None]:
    """Calls `action(deficient_bytes)` once, when the next job's first task has ended."""
    handle, calls = Coordinator.handle, list[bool]()

    def handle_and_look(self: Coordinator, *event: Any) -> Any:
        is_due = self.stopwatch.job_runs[job + 1] and not calls
        commands = handle(self, *event)
        if is_due:
            calls.append(True)
            nodes = self._dispatcher.nodes
            primaries = [address for address, node in nodes.items() if node.role == "primary"]
            held = held_by(self.inventory, primaries), held_by(self.inventory, nodes)
            risky = rescue_order.at_risk(self.unrolled, *held).items()
            action(sum(len(at) * rescue_order.tile_bytes_of(self.unrolled, m) for m, at in risky))
        return commands

    with patch.object(Coordinator, "handle", handle_and_look):
        yield
