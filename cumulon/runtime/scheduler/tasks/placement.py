"""Shares inputs, copies and small jobs out among the nodes that keep them."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.layout import Layout, Unrolled
from cumulon.plans.physical.lineage import Box
from cumulon.runtime.protocol import (
    ClusterNode,
)
from cumulon.tiles.grid import Index, even_cuts
from cumulon.tiles.store.tile_store import TileKey

BATCH_BYTES = 32 * 2**20
"""Roughly the most that one task loads, syncs or collects."""


class Placement:
    def __init__(
        self, run: Unrolled, nodes: Iterable[ClusterNode], uses_bucket: bool, shared_cores: int
    ) -> None:
        self.primaries: list[str] = []
        """The nodes that inputs, small jobs and outputs go to. With a bucket, that is all nodes."""
        self.mirrors: dict[str, str] = {}
        self.slots: dict[str, int] = {}
        self._run, self._uses_bucket, self._turns = run, uses_bucket, count()
        self._shared_cores = shared_cores
        for node in nodes:
            self.add_node(node)

    @property
    def has_transient_nodes(self) -> bool:
        return len(self.slots) > len(self.primaries)

    def add_node(self, node: ClusterNode) -> None:
        self.slots[node.address] = node.slots
        if self._uses_bucket:
            self.primaries.insert(
                0 if node.role == "primary" else len(self.primaries), node.address
            )
        elif node.role == "primary":
            self.primaries.append(node.address)
            if len(self.primaries) > 1:
                self.mirrors = dict(pairwise([*self.primaries, self.primaries[0]]))

    def cores_when_alone(self, node: str) -> int:
        """Those of its own slots and, where all nodes share a computer, of the others'."""
        return max(self.slots[node], min(sum(self.slots.values()), self._shared_cores))

    def next_primary(self) -> str:
        return self.primaries[next(self._turns) % len(self.primaries)]

    def batches(self, placed: Iterable[tuple[str, TileKey]]) -> list[tuple[str, list[TileKey]]]:
        """Group one matrix's tiles by node: a batch for each slot, or more if they are large."""
        by_node: defaultdict[str, list[TileKey]] = defaultdict(list)
        for node, key in placed:
            by_node[node].append(key)
        batches = []
        for node, keys in by_node.items():
            matrix = self._run.history.instances[keys[0].matrix].matrix
            share = len(keys) / self._run.layout.extent(matrix)[0]
            wanted = batch_count(self._run.layout, matrix, share, self.slots[node])
            cuts = even_cuts(len(keys), min(wanted, len(keys)))
            batches += [(node, keys[start:stop]) for start, stop in pairwise(cuts)]
        return batches


def largest_own_read(
    layout: Layout, job: Job, boxes: Iterable[tuple[int, Box]]
) -> tuple[int, Index] | None:
    """The matrix and first tile of a task's largest read that not every task makes."""
    most_bytes, read = 0.0, None
    for matrix, (rows, columns, _) in boxes:
        tiles = (rows.stop - rows.start) * (columns.stop - columns.start)
        all_tiles, nbytes = layout.extent(matrix)
        is_own = tiles < all_tiles and matrix in job.placing_reads
        if is_own and nbytes * tiles / all_tiles > most_bytes:
            most_bytes, read = nbytes * tiles / all_tiles, (matrix, (rows.start, columns.start))
    return read


def batch_count(layout: Layout, matrix: int, share: float, slots: int) -> int:
    """How many tasks move `share` of one of the template's matrices."""
    nbytes = share * layout.template.matrices[matrix].nbytes * layout.parts(matrix)
    return max(slots, int(-(-nbytes // BATCH_BYTES)))
