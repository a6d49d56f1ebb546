"""Brute force: which tiles must be made again, given what the surviving stores hold.

It uses no lineage function. It learns what a tile needs by computing it and watching its reads.
"""

from contextlib import suppress

import numpy as np

from cumulon.plans.physical.evaluation import compute_block
from cumulon.plans.physical.layout import Block
from cumulon.runtime.protocol import Compute, Finished, ListTiles, Load, NodeLost
from cumulon.tiles.grid import region_shape


def tiles_read_by(layout, job, part, row, column):
    seen = set()

    def request(matrix, i, j):
        seen.add((matrix, i, j))
        shape = region_shape(layout.grid(matrix).region(i, j))
        return lambda: np.ones(shape, layout.template.matrices[matrix].dtype)

    block = Block.of(part, [(row, column)])
    # Ones make a singular matrix, but by then LAPACK has been given all that it reads.
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        list(compute_block(job, layout.tiling, layout.parts(job.output), block, request))
    return seen


def deficient_by_brute_force(layout, held, reached):
    template = layout.template
    made = len(template.inputs) + reached
    wanted = {m for job in template.jobs[reached:] for m in job.reads}
    wanted |= set(template.outputs.values())
    stack = [(m, *at) for m in wanted if m < made for at in np.ndindex(layout.grid(m).counts)]
    deficient = set()
    while stack:
        matrix, row, column = stack.pop()
        if (matrix, 0, row, column) in held:
            continue
        for part, layer in enumerate(layout.written_layers(matrix)):
            key = (matrix, layer, row, column)
            if key not in held and key not in deficient:
                deficient.add(key)
                if job := template.producer(matrix):
                    stack += tiles_read_by(layout, job, part, row, column)
    return deficient


class Witness:
    """Stands between a run and its cluster, and notes what is ordered before and after a hit."""

    def __init__(self, cluster, look_at_stores):
        self._cluster, self._look = cluster, look_at_stores
        self.size, self.machine = cluster.size, cluster.machine
        self.primary_store_bytes, self.store_bytes = (
            cluster.primary_store_bytes,
            cluster.store_bytes,
        )
        self.reached = 0
        self.surveyed = False
        self.held = None
        self.finished_before = set()
        self.ordered_after = []
        self._writes = {}

    def open_session(self, run):
        self.run, self._session = run, self._cluster.open_session(run)
        self.nodes = self._session.nodes
        return self

    def send(self, command):
        work, writes = command.work, []
        if isinstance(work, Compute):
            writes = [(work.piece.output, work.piece.layer, *at) for at in work.piece.block.tiles]
        elif isinstance(work, Load):
            writes = work.keys
        if isinstance(work, ListTiles):
            self.surveyed = True
        elif self.surveyed:
            if self.held is None:
                self.held = self._look(self.run)
            self.ordered_after += writes
        elif isinstance(work, Compute):
            self.reached = work.piece.job.number
            self._writes.setdefault(command.node, {})[command.attempt] = writes
        self._session.send(command)

    def next_event(self):
        event = self._session.next_event()
        if isinstance(event, Finished):
            for writes in self._writes.values():
                self.finished_before.update(writes.get(event.attempt, ()))
        elif isinstance(event, NodeLost):
            # A late word from a dead node counts for nothing.
            self._writes.pop(event.node, None)
        return event

    def now(self):
        return self._session.now()

    def close(self):
        self._session.close()

    def release(self, run, keep=None):
        self._cluster.release(run, keep)

    def kill_transient_nodes(self):
        self._cluster.kill_transient_nodes()

    def check_repairs(self, layout):
        """Assert that exactly the deficient tiles were ordered, once each, and return them."""
        made = len(layout.template.inputs) + self.reached
        repairs = [key for key in self.ordered_after if key[0] < made]
        assert sorted(repairs) == sorted(deficient_by_brute_force(layout, self.held, self.reached))
        return set(repairs)
