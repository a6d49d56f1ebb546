"""One driver of a real fault schedule: `python -m tests.support.chaos_driver FOLDER SEED ATTEMPT`.

It runs the program on real processes, and does harm to them, their files and itself as it goes.
"""

import os
import random
import signal
import sys
import threading
from contextlib import suppress
from functools import partialmethod
from glob import glob
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import cumulon as cm
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.resources import ClusterSize
from cumulon.runtime.backends.dask.session import DaskSession
from cumulon.runtime.protocol import Delivered, Event, Tick
from cumulon.runtime.scheduler.config import Timing
from cumulon.tiles.grid import Tiling
from cumulon.tiles.io.lease import Lease
from tests.support.machines import MachineWithoutTileMemory

HARMS = ("kill", "kill", "stop", "notice", "join", "damage", "kill driver")
EVENTS = 55
"""A calm run has a few more than this."""
BATCH_SECONDS = (0, 0.03, 2, 2)
"""Job by job, in batches of a few jobs, and in those that go from one sync to the next."""


def program() -> cm.Program:
    """A loop with a verdict, a sparse product, partial sums and a solve."""
    rng = np.random.default_rng(0)
    S = cm.asarray(scipy.sparse.random_array((61, 61), density=0.1, rng=rng))
    W = cm.asarray(rng.normal(size=(23, 23)) / 5)

    def step(X: cm.Matrix) -> cm.Matrix:
        Y = cm.tanh(X @ W + S @ X / 4)
        return Y @ cm.linalg.inv(Y.T @ Y / 61 + cm.eye(23))

    start = cm.random.normal(size=(61, 23), seed=1)
    X, n_iter, _ = cm.iterate(step, start, 20, lambda _, new: abs(new).max() < 0.7, 5)
    return cm.Program(X=X, G=X.T @ X, n_iter=n_iter)


def plan_for(program: cm.Program) -> cm.Plan:
    """Small jobs in many tasks, so that every node has something to lose."""
    template = program.template
    tiling = Tiling.fixed(template.lengths, 21)
    splits = tuple(
        Split(*map(min, job.fixed_split or (3, 1, 2), job.tile_counts(tiling)))
        for job in template.jobs
    )
    return cm.Plan.of(Layout(template, tiling, splits), "chaos", ClusterSize(1, 1), None, {2: 2})


_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "notice": signal.SIGTERM}


class _FaultyCluster(cm.LocalCluster):
    def __init__(self, rng: random.Random, may_kill_driver: bool, folder: Path) -> None:
        super().__init__(
            rng.choice([0, 0, 1, 1, 2]), rng.choice([1, 1, 2]), threads=1, frozen_after=1.5
        )
        self._rng, self._work = rng, folder
        harms = HARMS[: None if may_kill_driver else -1]
        self._harms = {rng.randrange(EVENTS): rng.choice(harms) for _ in range(rng.randint(1, 3))}
        self._events, self._stopped = 0, set[int]()
        self.joining: list[threading.Thread] = []

    def _start(self) -> None:
        # With no memory for tiles, every read is of a file, where damage shows.
        self._share = MachineWithoutTileMemory(**vars(self._share))
        super()._start()

    def open_session(self, run: str) -> DaskSession:
        session: Any = super().open_session(run)
        next_event = session.next_event

        def next_event_after_harm() -> Event | Delivered:
            if harm := self._harms.pop(self._events, None):
                print(harm, flush=True)
                self._do(harm)
            event: Event | Delivered = next_event()
            self._events += not isinstance(event, Tick)
            is_deserted = all(node.pid in self._stopped for node in self.nodes)
            if is_deserted and not any(thread.is_alive() for thread in self.joining):
                self._do("join")
            return event

        session.next_event = next_event_after_harm
        return session  # type: ignore[no-any-return]

    def _do(self, harm: str) -> None:
        rng, nodes = self._rng, self.nodes
        if harm == "kill driver":
            os.kill(os.getpid(), signal.SIGKILL)
        elif harm == "join":
            role = rng.choice(["primary", "transient"])
            self.joining.append(threading.Thread(target=self.add, kwargs={role: 1}))
            self.joining[-1].start()
        elif harm == "damage":
            damage_tile_files(self._work, rng)
        elif nodes:
            os.kill(pid := rng.choice(nodes).pid, _SIGNALS[harm])
            self._stopped |= {pid} if harm == "stop" else set()


def damage_tile_files(folder: Path, rng: random.Random) -> None:
    """The packs of a work directory, or the tiles that nodes have spilled."""
    # Path.glob fails if a folder goes meanwhile.
    for path in map(Path, sorted(glob(f"{folder}/**/*.arrow", recursive=True))):  # noqa: PTH207
        with suppress(FileNotFoundError):
            content = bytearray(path.read_bytes())
            if content and rng.random() < 0.3:
                content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
                # A new file, as a node may have the old one mapped.
                path.with_suffix(".new").write_bytes(content[: rng.choice([None, None, 100])])
                path.with_suffix(".new").replace(path)


def main(folder: Path, seed: int, attempt: int) -> None:
    rng, job = random.Random(f"{seed} {attempt}"), program()
    with _FaultyCluster(rng, attempt < 2, folder) as cluster:
        plan, work = plan_for(job), os.environ.get("CHAOS_WORKDIR", folder / "work")
        uses_bucket = not cluster.size.primary
        result = cm.run(job, cluster, plan=plan, out=folder / "out", workdir=work, resume=True)
        print("batches\n" * result.stats["batches"], end="")
        print("with a bucket" if uses_bucket else "with primary nodes", flush=True)
        for thread in cluster.joining:
            thread.join()


if __name__ == "__main__":
    # A killed driver's lease would otherwise last half a minute.
    Lease.__init__ = partialmethod(Lease.__init__, renew_seconds=0.5, expiry_seconds=2)
    batch_seconds = random.Random(sys.argv[2]).choice(BATCH_SECONDS)
    Timing.__init__ = partialmethod(Timing.__init__, batch_seconds=batch_seconds)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
