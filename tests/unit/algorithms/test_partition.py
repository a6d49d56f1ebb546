"""A graph in parts means what the graph did, and is partitioned only once."""

import json
import pickle
import tracemalloc
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import cumulon as cm
from cumulon.algorithms._partition import edges, methods
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.tiles.formats import limits
from cumulon.tiles.parts import group_parts
from tests.support.helpers import assert_close
from tests.support.marks import slow, slow_except
from tests.support.meshes import shuffled_mesh
from tests.support.simulated import SimulatedCluster
from tests.unit.tiles.loading import dense

FIXTURE = Path(__file__).parents[2] / "fixtures" / "graph-v1.parts"
MESH = shuffled_mesh(8)
N = MESH.shape[0]
X = np.random.default_rng(0).normal(size=(N, 3))
v = X[:, 0]
partition = cm.algorithms.partition


@pytest.fixture(scope="module")
def G(tmp_path_factory):
    return partition(MESH, 6, path=tmp_path_factory.mktemp("parts") / "mesh.parts")


def stored(G):
    return G.node.op.source


def cut_share(G, graph):
    entries = stored(G).index.parts.entries
    assert entries.sum() == graph.nnz
    return 1 - np.trace(entries) / graph.nnz


def _pointer_jumping(A):
    return cm.iterate(lambda x: x[x], (A @ cm.asarray(v) > 0) * cm.arange(N) // 2, 3)[0]


IN_PARTS = {
    "from the left": lambda A: v @ A,
    "from the right": lambda A: A @ X,
    "transposed": lambda A: (A + 2 * A.T) @ v,
    "degrees": lambda A: (A != 0).sum(axis=0) - A.sum(axis=1),
    "extremes": lambda A: A.min(axis=0) + (-A).max(axis=1) + A.max(),
    "dense steps": lambda A: (A + 1).prod(axis=0) / np.exp(A).sum(axis=1),
    "laplacian": lambda A: X.T @ ((cm.eye(N) * A.sum(axis=1) - A) @ X),
    "triangles": lambda A: ((A @ A) * A).sum(axis=1),
    "diagonal": lambda A: cm.diag(A @ A.T),
    "power": lambda A: cm.linalg.matrix_power(A, 3) @ v,
    "positions": lambda A: (A @ cm.arange(N)) * cm.arange(N),
    "upper half": lambda A: (A * (cm.arange(N)[:, None] < cm.arange(N))).sum(axis=0),
    "draws": lambda A: A @ cm.random.normal(size=N, seed=1),
    "scan": lambda A: A @ np.cumsum(A @ v),
    "order": lambda A: np.argsort(A @ v)[:5] + (A != 0).sum(axis=0).argmax(),
    "slices": lambda A: (A @ X)[3:9, 1:],
    "stacked": lambda A: cm.concat([A @ X, A.T @ X], axis=1)[:, ::2],
    "lazy positions": _pointer_jumping,
    "infinity": lambda A: A @ np.where(np.arange(N) == 7, np.inf, v),
}
AS_GIVEN = {
    "itself": lambda A: A,
    "a row": lambda A: A[5],
    "first largest": lambda A: A.argmax(axis=0),
    "with another": lambda A: (A + cm.asarray(sp.csr_array(MESH.T))) @ v,
    "with other parts": lambda A: (A * partition(MESH, 3, "hash")) @ v,
    "solved": lambda A: cm.linalg.solve(A + 30 * cm.eye(N), v),
}


QUICK = "from the left", "extremes", "laplacian", "triangles", "scan", "itself", "with other parts"


@pytest.mark.parametrize("name", slow_except([*IN_PARTS, *AS_GIVEN], *QUICK))
def test_an_operation_means_what_it_did(name, G):
    operation = (IN_PARTS | AS_GIVEN)[name]
    program = cm.Program(Y=operation(G))
    assert bool(program.template.parts) == (name in IN_PARTS)
    assert any("parts are not used" in note for note in program.template.rewrites) == (
        name in AS_GIVEN
    )
    expected = dense(operation(cm.asarray(MESH)).compute())
    assert_close(dense(cm.run(program, SimulatedCluster(1, 2))["Y"]), expected)


@pytest.mark.parametrize("name", [*map(slow, IN_PARTS)])
@pytest.mark.parametrize("tile", [7, 40])
def test_it_does_at_any_tiles_and_through_a_loss(name, tile, G):
    program = cm.Program(Y=IN_PARTS[name](G))
    found = cm.run(program, whole := SimulatedCluster(1, 2), tile=tile)["Y"]
    assert_close(found, IN_PARTS[name](cm.asarray(MESH)).compute())
    hit = SimulatedCluster(1, 2, losses={whole.events // 2: ["t0"]})
    assert np.array_equal(cm.run(program, hit, tile=tile)["Y"], found)


@pytest.mark.slow
def test_pagerank_matches_networkx(G):
    scores = cm.algorithms.pagerank(G, personalization=abs(v), tol=1e-10)
    graph = nx.from_scipy_sparse_array(MESH, create_using=nx.DiGraph)
    expected = nx.pagerank(graph, personalization=dict(enumerate(abs(v))), tol=1e-12, max_iter=500)
    assert np.allclose(scores.scores.compute(), [expected[at] for at in range(N)], atol=1e-9)


ALGORITHMS = {
    "pagerank": lambda A: cm.algorithms.pagerank(A, max_iter=3, tol=0).scores,
    "distances": lambda A: cm.algorithms.shortest_paths(A, [3, 40], expected_iter=20).distances,
    "hops": lambda A: cm.algorithms.shortest_paths(A, 3, unweighted=True).distances,
    "components": lambda A: cm.algorithms.connected_components(A).labels,
    "colours": lambda A: cm.algorithms.greedy_color(A, random_state=0).colors,
    "triangles": lambda A: cm.algorithms.triangles(A).counts,
}


@pytest.mark.parametrize("name", slow_except(ALGORITHMS, "distances", "components"))
def test_an_algorithm_sees_stored_zeros_and_reorders_nothing_in_its_loop(name):
    rng, found = np.random.default_rng(0), MESH.tocoo()
    kept = rng.random(found.nnz) < 0.3
    weights = rng.integers(0, 3, kept.sum()) / 2
    graph = sp.csr_array((weights, (found.row[kept], found.col[kept])), MESH.shape)
    program = cm.Program(Y=ALGORITHMS[name](partition(graph, 4)))
    assert_close(cm.run(program, SimulatedCluster(1, 1))["Y"], ALGORITHMS[name](graph).compute())
    template = program.template
    orders = {at for at, leaf in enumerate(template.inputs) if leaf.name in ("order", "places")}
    assert template.parts
    assert all(orders.isdisjoint(job.reads) for job in template.jobs if job.runs > 1)


@pytest.mark.parametrize("method", methods.METHODS)
@pytest.mark.parametrize(
    "graph",
    [
        sp.csr_array((5, 5)),
        sp.csr_array([[2]], dtype=np.int8),
        sp.eye_array(9, dtype=np.float32, format="csr"),
        sp.csr_array(nx.to_scipy_sparse_array(nx.star_graph(40)), dtype=bool),
    ],
    ids=["empty", "one vertex", "loops", "star"],
)
def test_odd_graphs_come_back_whole(graph, method, capfd):
    n = graph.shape[0]
    G = partition(graph, min(n, 9), method)
    assert G.dtype == graph.dtype and (G.compute() != graph).nnz == 0
    assert np.array_equal((G @ np.arange(n)).compute(), graph @ np.arange(n))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("method", "most_cut"), [("metis", 0.15), slow("fennel", 0.35)])
def test_parts_are_even_and_cut_few_edges(method, most_cut):
    G = partition(mesh := shuffled_mesh(40), 8, method)
    assert cut_share(G, mesh) < most_cut < 0.8 < cut_share(partition(mesh, 8, "hash"), mesh)
    assert np.diff(stored(G).index.parts.cuts).max() < 1.2 * 40**2 / 8


def test_grouping_finds_the_parts_that_belong_together():
    teams = np.random.default_rng(0).permutation([0] * 3 + [1] * 3 + [2] * 6)
    groups = group_parts(1 + 50 * np.equal.outer(teams, teams), [1, 1, 2])
    assert np.array_equal(np.equal.outer(groups, groups), np.equal.outer(teams, teams))
    assert np.bincount(groups).tolist() == [3, 3, 6]
    assert len(set(group_parts(np.ones((3, 3)), [1] * 7))) == 3


@pytest.fixture
def edge_list(tmp_path, monkeypatch):
    """It counts as too large for the driver to hold, and has text ids and a repeated edge."""
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 0)
    monkeypatch.setattr(edges, "BATCH_ENTRIES", 100)
    found = MESH.tocoo()
    lines = [f"v{i:02} v{j:02} {w}\n" for i, j, w in zip(*found.coords, found.data, strict=True)]
    (path := tmp_path / "mesh.edges").write_text("".join([*lines, lines[0]]))
    return path


@pytest.mark.parametrize("method", methods.METHODS)
def test_a_file_keeps_its_ids_and_its_rule_for_repeats(method, edge_list, tmp_path):
    given = cm.load(edge_list, relabel=True, duplicates="sum")
    G = partition(given, 4, method, path=tmp_path / "mesh.parts")
    weights = pd.Series(v, given.row_labels)
    for graph in (G, cm.load(tmp_path / "mesh.parts")):
        product = graph @ weights[::-1]
        assert product.row_labels.tolist() == given.row_labels.tolist()
        assert_close(product.compute(), given.compute() @ v)


def test_a_refused_repeat_is_named_and_leaves_no_file(edge_list, tmp_path):
    with pytest.raises(ValueError, match="v00"):
        partition(cm.load(edge_list, relabel=True), 4, path=tmp_path / "mesh.parts")
    assert list(tmp_path.iterdir()) == [edge_list]


@pytest.mark.slow
def test_fennel_holds_far_less_than_the_edges(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 0)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 2**17)
    monkeypatch.setattr(edges, "BATCH_ENTRIES", 2**15)
    scipy.io.mmwrite(tmp_path / "mesh.mtx", mesh := shuffled_mesh(120, reach=6))
    partition(MESH, 2, "fennel")
    given = cm.load(tmp_path / "mesh.mtx")
    tracemalloc.start()
    G = partition(given, 64, "fennel")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * mesh.nnz
    assert (G.compute() != mesh).nnz == 0


@pytest.mark.parametrize("path", [None, "memory://graphs/mesh.parts"])
def test_a_second_call_finds_the_file(path, monkeypatch):
    first = partition(2 * cm.asarray(MESH), 4, path=path)
    monkeypatch.setitem(methods.METHODS, "metis", None)
    second = partition(2 * cm.asarray(MESH), 4, path=path)
    assert stored(first).identity() == stored(second).identity()
    assert_close((second @ v).compute(), 2 * MESH @ v)


def test_another_graph_gets_its_own_file_and_replaces_none(tmp_path):
    partition(MESH, 4)
    assert_close((partition(3 * MESH, 4) @ v).compute(), 3 * MESH @ v)
    partition(MESH, 4, path=(path := tmp_path / "mesh.parts"))
    content = path.read_bytes()
    for other in ((3 * MESH, 4), (MESH, 5), (MESH, 4, "hash")):
        with pytest.raises(ValueError, match="holds another graph"):
            partition(*other, path=path)
    assert path.read_bytes() == content
    path.write_text("my notes")
    with pytest.raises(ValueError, match="does not end like a file of parts"):
        partition(MESH, 4, path=path)
    assert path.read_text() == "my notes"


def test_a_file_of_version_1_opens():
    G = cm.load(FIXTURE)
    ring = np.roll(np.diag(np.arange(1.0, 7)), 1, axis=1)
    assert G.row_labels.tolist() == G.column_labels.tolist() == list("abcdef")
    assert np.array_equal(G.compute().toarray(), ring)
    assert np.array_equal(G.sum(axis=0).compute(), ring.sum(axis=0))


def test_damage_anywhere_in_the_file_is_an_error(tmp_path):
    content, path = FIXTURE.read_bytes(), tmp_path / "bad.parts"
    flipped = (content[:at] + bytes([content[at] ^ 64]) + content[at + 1 :] for at in (3, 100, -3))
    for damaged in (*flipped, content[1:], content[:-1], content.replace(b"[0, 3,", b"[0, 7,")):
        path.write_bytes(damaged)
        for operation in (lambda G: G, lambda G: G.sum(axis=0)):
            with pytest.raises(ValueError, match=r"bad\.parts is damaged"):
                operation(cm.load(path)).compute()


def test_it_travels_as_its_path(G):
    program = cm.Program(y=v @ G)
    sent = from_graph(
        json.loads(json.dumps(to_graph(program))),
        lambda loading: cm.load(loading.path, loading.format),
    )
    assert sent.template.parts and sent.template.structure == program.template.structure
    assert len(pickle.dumps(stored(G).ordered)) < 2000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MESH[:5], 2), "must be square"),
        ((MESH.toarray(), 2), r"cm\.sparse"),
        ((cm.placeholder((9, 9), density=0.1), 2), "needs G's edges"),
        ((MESH, 0), "n_parts"),
        ((MESH, N + 1), "n_parts"),
        ((MESH, 2, "spectral"), "one of 'metis'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        partition(*arguments)


def test_a_graph_too_large_for_metis_is_sent_to_fennel(monkeypatch):
    monkeypatch.setattr(methods, "METIS_BYTES", 2**50)
    with pytest.raises(cm.CumulonError, match="fennel"):
        partition(MESH, 2)
