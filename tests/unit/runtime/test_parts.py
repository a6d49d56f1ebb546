"""Nodes own the parts of a graph: what they load, what they exchange, and what a loss changes."""

from collections import defaultdict

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.runtime.protocol import Load, Parse
from cumulon.tiles.sparse import tile_bytes
from tests.support.marks import slow
from tests.support.meshes import shuffled_mesh
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import DriverKilled, Fault, SimulatedLink

MESH, PARTS = shuffled_mesh(24), 12


@pytest.fixture(scope="module")
def G(tmp_path_factory):
    return cm.algorithms.partition(MESH, PARTS, path=tmp_path_factory.mktemp("parts") / "G.parts")


@pytest.fixture(autouse=True)
def sums_are_shared(monkeypatch):
    """As they are for a graph of over 130,000 vertices."""
    monkeypatch.setattr(cm.Program, "_thresholds", Thresholds(min_parallel_bytes=0))


def walk(G, iterations=4):
    def step(x):
        return (x / x.sum()) @ G

    return cm.Program(x=cm.iterate(step, cm.ones(len(G)), iterations)[0])


class Watched(SimulatedCluster):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.moved_bytes, self.columns = 0, defaultdict(set)

    def send(self, command):
        assert not isinstance(command.work, Parse)
        if isinstance(command.work, Load) and not command.work.source.on_driver:
            self.columns[command.node] |= {key.column for key in command.work.keys}
        super().send(command)

    def fetch(self, *arguments):
        fetching = super().fetch(*arguments)
        self.moved_bytes += 0 if fetching.exception() else tile_bytes(fetching.result())
        return fetching

    def link(self, *arguments):
        cluster = self

        class Counted(SimulatedLink):
            def send(self, letter):
                cluster.moved_bytes += sum(tile_bytes(tile) for _, tile in letter.mail)
                super().send(letter)

        return Counted(self, *arguments)

    @property
    def fetched_graph(self):
        return any(key.matrix == 0 for _, key in self.fetches)


def test_each_node_loads_its_own_parts_and_is_sent_only_those_that_border_them(G):
    moved = []
    for iterations in (2, 4):
        cm.run(walk(G, iterations), cluster := Watched(0, 3), store="bucket")
        moved.append(cluster.moved_bytes)
    assert sorted(len(own) for own in cluster.columns.values()) == [PARTS // 3] * 3
    assert not cluster.fetched_graph
    order, cuts = G.node.op.source.order, G.node.op.source.index.parts.cuts
    members = np.split(order, cuts[1:-1])
    bordering = 0
    for own in cluster.columns.values():
        is_read = MESH[:, np.concat([members[part] for part in own])].sum(axis=1) > 0
        others = (members[part] for part in range(PARTS) if part not in own)
        bordering += sum(len(vertices) for vertices in others if is_read[vertices].any())
    sums = 3 * PARTS
    assert 0 <= (moved[1] - moved[0]) / 2 / 8 - bordering <= sums
    assert bordering < 0.7 * 2 * len(order)


@pytest.mark.parametrize("faults", [[Fault("kill", "t1")], slow([Fault("join", "t3")])])
def test_a_cluster_of_a_new_size_loads_its_shares_from_the_store(faults, G, monkeypatch):
    monkeypatch.setattr("cumulon.runtime.scheduler.batches.extents.MAX_STEPS", 4)
    cluster = Watched(0, 3, faults={12: faults})
    cm.run(walk(G, 12), cluster, store="bucket")
    assert not cluster.fetched_graph
    assert set().union(*(cluster.columns[node] for node in cluster.agents)) == set(range(PARTS))
    assert all(
        len(cluster.columns[node]) >= PARTS // len(cluster.agents) for node in cluster.agents
    )


CHANGES = {
    "partial": [Fault("kill", "t0")],
    "total": [
        Fault("kill", "t0"),
        Fault("kill", "t1"),
        *(Fault("join", f"t{n}") for n in (2, 3, 4)),
    ],
    "growth": [Fault("join", "t2")],
}


@pytest.mark.parametrize("tries", [1, slow(8)])
@pytest.mark.parametrize("in_batches", [True, slow(False)])
@pytest.mark.parametrize(("store", "primary"), [slow("nodes", 1), ("bucket", 0)])
def test_the_bits_outlast_losses_and_growth(store, primary, in_batches, tries, G, request):
    if not in_batches:
        request.getfixturevalue("long_jobs")
    program, expected = walk(G), np.ones(len(G))
    for _ in range(4):
        expected = expected / expected.sum() @ MESH
    found = cm.run(program, whole := SimulatedCluster(primary, 2), store=store)["x"]
    assert np.allclose(found, expected, rtol=1e-12)
    for at in np.linspace(0, whole.events, tries + 2, dtype=int)[1:-1].tolist():
        for faults in CHANGES.values():
            cluster = SimulatedCluster(primary, 2, seed=at, faults={at: faults})
            assert np.array_equal(cm.run(program, cluster, store=store)["x"], found)


@pytest.mark.usefixtures("long_jobs")
def test_a_run_resumes_on_other_nodes_without_partitioning_again(tmp_path, monkeypatch):
    def run(cluster, **options):
        program = walk(cm.algorithms.partition(MESH, 6), 3)
        return cm.run(program, cluster, store="bucket", **options)["x"]

    expected = run(whole := SimulatedCluster(0, 2))
    monkeypatch.setattr("cumulon.algorithms._partition.storing.METHODS", {})
    killed = SimulatedCluster(0, 2, faults={whole.events * 2 // 3: [Fault("kill driver")]})
    with pytest.raises(DriverKilled):
        run(killed, workdir=tmp_path)
    assert np.array_equal(run(SimulatedCluster(0, 3), workdir=tmp_path, resume=True), expected)


@pytest.mark.slow
def test_worker_processes_read_the_file_and_keep_the_bits_through_a_hit(G):
    with cm.LocalCluster(1, 1) as cluster:
        found = cm.run(walk(G, 40), cluster)["x"]
        hit = cm.run(walk(G, 40), cluster, hit_at=0.5)
    assert hit.stats["hits"] == 1 and np.array_equal(hit["x"], found)
