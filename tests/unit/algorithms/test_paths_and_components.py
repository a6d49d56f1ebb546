import json

import networkx as nx
import numpy as np
import pytest
from scipy import io, sparse
from scipy.sparse import csgraph

import cumulon as cm
from cumulon.algorithms import connected_components, shortest_paths
from cumulon.language.building import apply_operator
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.plans.operators.graphs.frontiers import Settle
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.tiles.kernels.graphs import frontiers
from tests.support.helpers import hand_plan, same_bits
from tests.support.marks import seeds, slow, slow_except
from tests.support.simulated import SimulatedCluster
from tests.unit.algorithms.support import computed, program_of


def random_graph(seed, n=60, degree=1.5):
    """With self-loops, isolated nodes and weights of zero."""
    rng = np.random.default_rng(seed)
    ends = np.unique(rng.integers(0, n - 5, (2, int(degree * n))), axis=1)
    ends = np.unique(np.hstack([ends, [[2, 7], [2, 7]]]), axis=1).astype(np.int32)
    return sparse.csr_array((rng.integers(0, 4, ends.shape[1]) * 0.25, tuple(ends)), (n, n))


def lowest_positions(G):
    count, labels = csgraph.connected_components(G, connection="weak")
    return count, np.unique(labels, return_index=True)[1][labels]


def assert_matches_csgraph(lazy, G, sources, **options):
    count, labels = lowest_positions(G)
    weighted, hops = (shortest_paths(lazy, sources, flag).distances for flag in (False, True))
    found = cm.compute(weighted, hops, *connected_components(lazy)[:2], **options)
    np.testing.assert_allclose(found[0], csgraph.dijkstra(G, indices=sources), rtol=1e-14)
    assert np.array_equal(found[1], csgraph.dijkstra(G, indices=sources, unweighted=True))
    np.testing.assert_array_equal(found[2], labels, strict=True)
    assert found[3] == count


@pytest.mark.parametrize("seed", seeds(10, quick=2))
def test_random_graphs_match_csgraph(seed):
    G = random_graph(seed, degree=0.8 + seed)
    assert_matches_csgraph(G, G, [3, 59, 3, 0] if seed % 2 else 2, tile=25)


@pytest.mark.parametrize("lost", [["t1"], ["t0", "t1"]])
@pytest.mark.parametrize("share", [slow(0.2), 0.5, slow(0.65)])
def test_partial_and_total_losses_change_no_bit(lost, share):
    G = random_graph(3, degree=2) / 3
    program = cm.Program(d=shortest_paths(G, [0, 1]).distances, c=connected_components(G).labels)
    plan, cluster = hand_plan(program, 30, lambda job: (1, 2, 2)), SimulatedCluster(1, 2)
    calm = cm.run(program, cluster, plan=plan)
    losses = {int(share * cluster.events): lost}
    result = cm.run(program, SimulatedCluster(1, 2, losses=losses), plan=plan)
    assert result.stats["hits"] == 1
    assert same_bits(result["d"], calm["d"]) and same_bits(result["c"], lowest_positions(G)[1])


@pytest.mark.parametrize("seed", seeds(24, quick=2))
def test_any_mix_of_listed_edges_and_unsettled_changes_matches_csgraph(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(frontiers, "MIN_LISTED_EDGES", rng.choice([0, 30, 10**6]))
    monkeypatch.setattr(frontiers, "COPIES_AN_ENTRY", rng.choice([0, 0.5, 8]))
    n, tile = [(300, 110), (9000, 3000)][seed % 2]
    G = random_graph(seed, n, degree=rng.choice([1.6, 4])).astype(rng.choice(["f4", "f8"]))
    sources, unweighted = rng.integers(n, size=rng.choice([1, 3])), bool(seed % 3 == 2)
    lazy, G = (cm.asarray(G).T, G.T) if seed % 4 == 3 else (G, G)
    program = cm.Program(d=shortest_paths(lazy, sources, unweighted).distances)
    found = cm.run(from_graph(json.loads(json.dumps(to_graph(program))), None), tile=tile)["d"]
    assert np.array_equal(found, csgraph.dijkstra(G, indices=sources, unweighted=unweighted))


def test_a_small_frontier_neither_copies_nor_scans_the_distances(monkeypatch):
    copies, with_changes = [], frontiers.with_changes
    monkeypatch.setattr(frontiers, "with_changes", lambda *t: copies.append(1) or with_changes(*t))
    monkeypatch.setattr(frontiers, "join_product", None)
    G = path_graph(np.arange(60))
    G.resize(500_000, 500_000)
    distances = shortest_paths(G, 0).distances.compute(tile=250_000)
    assert distances[:61].tolist() == [*range(60), np.inf]
    assert len(copies) == 2, "one for each tile, at the end"


def test_a_step_after_settle_does_not_write_over_the_tile_that_it_passes_on():
    values, unchanged = np.arange(40.0).reshape(2, 20), cm.asarray(sparse.csr_array((2, 20)))
    settled = cm.asarray(values) + 1
    same = apply_operator(Settle(), values.shape, settled, unchanged, unchanged)
    negated = -same
    found = cm.run(cm.Program(negated=negated, later=settled @ negated.T, settled=settled))
    assert np.array_equal(found["negated"], -values - 1)
    assert np.array_equal(found["later"], (values + 1) @ (-values - 1).T)
    assert np.array_equal(found["settled"], values + 1)


def test_a_sparse_copy_of_a_vector_leaves_a_graphs_tiles_long():
    G, v = cm.placeholder((4_000_000, 4_000_000), 1e-6), cm.placeholder((1, 4_000_000))
    template = cm.Program(y=cm.sparse(2 * v, 0.01) @ G).template
    assert max(tiling.edge(4_000_000) for tiling in candidate_tilings(template, 2)) > 100_000


def test_a_dense_graph_has_no_edge_at_zero_or_infinity():
    G = random_graph(0).toarray()
    G[0, 59] = np.inf
    assert_matches_csgraph(G, csgraph.csgraph_from_dense(G), [0, 1])


@pytest.mark.parametrize("name", [slow("bcspwr10.mtx"), slow("bcsstk13.mtx"), slow("cryg2500.mtx")])
def test_shared_matrices_match_csgraph(name, shared):
    path = shared / "matrices" / name
    assert_matches_csgraph(abs(cm.load(path)), abs(sparse.csr_array(io.mmread(path))), [0, 17])


def test_wiki_votes_by_original_id(shared):
    path = shared / "matrices" / "Wiki-Vote.txt"
    G = cm.load(path, "edges", relabel=True)
    graph = nx.read_edgelist(path, create_using=nx.DiGraph, nodetype=int)
    distances, ids, _ = computed(shortest_paths(G, 30))
    reached = {node: d for node, d in zip(ids, distances, strict=True) if d < np.inf}
    assert reached == nx.single_source_shortest_path_length(graph, 30)
    labels, count, ids, _ = computed(connected_components(G))
    found = {frozenset(ids[labels == label].tolist()) for label in set(labels)}
    assert found == set(map(frozenset, nx.weakly_connected_components(graph)))
    assert count == len(found)


def test_text_ids_name_the_sources_and_stay_in_the_labels(tmp_path):
    (tmp_path / "g.edges").write_text("oak elm 0\nelm ash 2\noak ash 3\nfir yew 0\nyew yew 1\n")
    G = cm.load(tmp_path / "g.edges", relabel=True)
    distances, labels = shortest_paths(G, ["oak", "fir"]).distances, connected_components(G).labels
    assert distances.row_labels.tolist() == ["oak", "fir"]
    from_oak = dict(zip(distances.column_labels, distances.compute()[0], strict=True))
    assert from_oak == {"oak": 0, "elm": 0, "ash": 2, "fir": np.inf, "yew": np.inf}
    groups = dict(zip(labels.row_labels, labels.compute(), strict=True))
    assert groups["oak"] == groups["elm"] == groups["ash"] != groups["fir"] == groups["yew"]
    assert shortest_paths(G, "oak").distances.row_labels.tolist() == G.row_labels.tolist()
    for source in ("beech", 0):
        with pytest.raises(ValueError, match=f"the source {source!r} is no node of G"):
            shortest_paths(G, source)


@pytest.mark.parametrize("seed", seeds(5, quick=1))
def test_negative_weights_match_bellman_ford(seed):
    G = random_graph(seed, degree=3).tocoo()
    heights = np.random.default_rng(seed).integers(0, 9, 60)
    G.data += heights[G.row] - heights[G.col]
    expected = csgraph.bellman_ford(G.tocsr(), indices=[1, 2])
    assert expected.min() < 0
    assert np.array_equal(shortest_paths(G, [1, 2]).distances.compute(), expected)


def path_graph(order):
    n = len(order)
    return sparse.coo_array((np.ones(n - 1), (order[:-1], order[1:])), (n, n))


def test_only_a_negative_cycle_that_a_source_reaches_is_an_error():
    G = path_graph(np.arange(12)).tolil()
    G[5, 3] = -2.5
    for field in ("distances", "n_iter"):
        with pytest.raises(ValueError, match="cycle of negative length"):
            getattr(shortest_paths(G, 0), field).compute()
    assert shortest_paths(G, 6).distances.compute()[-1] == 5
    assert shortest_paths(G, 0, unweighted=True).distances.compute()[-1] == 11


def test_a_negative_cycle_is_found_long_before_the_limit():
    G = sparse.coo_array(([1.0, -1.0], ([0, 1], [1, 1])), (50_000, 50_000))
    with pytest.raises(ValueError, match="cycle of negative length"):
        shortest_paths(G, 0).distances.compute()


def test_a_path_through_every_node_and_a_single_node_are_no_cycle():
    result = computed(shortest_paths(-path_graph(np.arange(9)), 0))
    assert (result.distances.tolist(), result.n_iter) == (list(range(0, -9, -1)), 9)
    assert shortest_paths([[3]], 0).distances.compute().tolist() == [0]
    assert connected_components([[0]]).n_components.compute() == 1


@pytest.mark.parametrize("weight", [np.nan, -np.inf])
def test_weights_without_a_length_are_refused(weight):
    with pytest.raises(ValueError, match="G holds NaN or minus infinity"):
        shortest_paths(sparse.csr_array([[0, 1], [weight, 0]]), 0).distances.compute()


@pytest.mark.parametrize("sources", [3, -1, 0.5, "a", [], [[0]], True, None])
def test_bad_sources_are_refused(sources):
    with pytest.raises(ValueError, match="source"):
        shortest_paths(np.eye(3), sources)


@pytest.mark.parametrize(
    "order", slow_except(["rising", "falling", "shuffled", "zigzag"], "shuffled")
)
def test_a_long_path_takes_a_logarithmic_number_of_rounds(order):
    nodes = np.arange(2**13)
    nodes = {
        "rising": nodes,
        "falling": nodes[::-1],
        "shuffled": np.random.default_rng(0).permutation(nodes),
        "zigzag": np.where(nodes % 2, nodes // 2, len(nodes) - 1 - nodes // 2),
    }[order]
    result = computed(connected_components(path_graph(nodes)))
    assert not result.labels.any()
    assert result.n_iter <= 13 + 4


@pytest.mark.parametrize("call", [lambda G: shortest_paths(G, 0), slow(connected_components)])
def test_a_billion_edges_can_be_planned(call):
    n = 2**26
    program = program_of(call(cm.placeholder((n, n), 16 / n)))
    assert "job" in str(cm.explain(program)).lower()


def test_nan_and_minus_infinity_are_no_edges_of_a_dense_graph_without_weights():
    G = np.array([[0, np.nan, -np.inf, 5], *np.zeros((3, 4))])
    hops, labels = cm.compute(shortest_paths(G, 0, True).distances, connected_components(G).labels)
    assert hops.tolist() == [0, np.inf, np.inf, 1] and labels.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize("sources", [{0, 1}, [0, [1]], {0: 1}])
def test_a_set_or_a_ragged_list_of_sources_is_refused(sources):
    with pytest.raises(cm.CumulonError, match="an id, or a list"):
        shortest_paths(np.eye(2), sources)
