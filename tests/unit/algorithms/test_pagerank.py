import networkx as nx
import numpy as np
import pytest
from scipy import sparse

import cumulon as cm
from cumulon.algorithms import pagerank
from tests.support.marks import slow, slow_except
from tests.unit.algorithms.support import SPARSE, STORAGES, computed, counts, program_of

EDGES = counts(40, 40) * (np.arange(40) % 5 > 0)[:, None]
"""Every fifth node dangles."""


def networkx_scores(graph, tol=1e-6, **options):
    """NetworkX multiplies its tolerance by the number of nodes."""
    return nx.pagerank(graph, tol=tol / len(graph), **options)


def by_id(result):
    scores, ids = cm.compute(result.scores, result.ids)
    return dict(zip(ids.tolist(), scores.tolist(), strict=True))


@pytest.mark.parametrize("store", slow_except(STORAGES, SPARSE))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0.5, "tol": 1e-12},
        {"weight": None},
        {"personalization": {1: 2, 7: 1, "absent": 5}},
        {"personalization": {3: 1}, "dangling": {2: 1, 4: 3}, "nstart": {0: 7}},
    ],
)
def test_scores_are_networkxs(options, store):
    expected = networkx_scores(nx.DiGraph(EDGES), **options)
    assert by_id(pagerank(store(EDGES), **options)) == pytest.approx(expected, abs=1e-15)


def test_a_graph_without_edges_gives_back_the_personalization():
    result = computed(pagerank(np.zeros((3, 3), bool), personalization=[1, 0, 3]))
    assert result.scores == pytest.approx([0.25, 0, 0.75])
    assert (result.n_iter, result.converged) == (2, True)


def test_text_ids_key_a_dict_and_stay_in_the_row_labels(tmp_path):
    (tmp_path / "links.edges").write_text("oak elm\nelm ash\nash oak\noak yew\n")
    G = cm.load(tmp_path / "links.edges", relabel=True)
    graph = nx.read_edgelist(tmp_path / "links.edges", create_using=nx.DiGraph)
    scores, ids, *_ = computed(pagerank(G, personalization={"elm": 1}))
    expected = networkx_scores(graph, personalization={"elm": 1})
    assert dict(zip(G.row_labels[ids], scores, strict=True)) == pytest.approx(expected)


def test_ids_with_gaps_reach_a_derived_graph_and_match_a_plan_without_data(tmp_path):
    (tmp_path / "links.edges").write_text("10 30\n30 70\n10 70\n70 90\n")
    G = cm.load(tmp_path / "links.edges", relabel=True)
    expected = networkx_scores(nx.read_edgelist(tmp_path / "links.edges", nodetype=int))
    assert by_id(pagerank(G + G.T)) == pytest.approx(expected)
    planned, real = (program_of(pagerank(g)).template for g in (cm.placeholder((4, 4), 0.1), G))
    assert planned.fingerprint == real.fingerprint


def test_wiki_votes_by_original_id(shared):
    path = shared / "matrices" / "Wiki-Vote.txt"
    scores = by_id(pagerank(cm.load(path, "edges", relabel=True)))
    expected = networkx_scores(nx.read_edgelist(path, create_using=nx.DiGraph, nodetype=int))
    assert scores == pytest.approx(expected, rel=1e-12)
    assert max(scores, key=scores.get) == 4037


def test_two_million_nodes_do_not_loosen_the_tolerance():
    n = 2_000_000
    targets = np.r_[1, 2, 2, np.zeros(n - 3, int)]
    result = computed(pagerank(sparse.csr_array((np.ones(n), targets, np.arange(n + 1)), (n, n))))
    assert result.scores[:3] == pytest.approx([0.1275, 0.1084, 0.6141], abs=1e-4)
    assert result.converged


@pytest.mark.parametrize(("alpha", "tol"), [(0.9, 1e-4), slow(0.9, 1e-8), (0, 1e-6)])
def test_the_default_limit_is_enough_for_the_slowest_graph(alpha, tol):
    result = computed(pagerank([[0, 1], [1, 0]], alpha, tol=tol, nstart=[1, 0]))
    assert result.converged
    assert result.scores == pytest.approx([0.5, 0.5], abs=tol)


@pytest.mark.parametrize("scale", [slow(1e-12), 1e12])
def test_the_weights_scale_does_not_matter(scale):
    assert by_id(pagerank(EDGES * scale)) == pytest.approx(networkx_scores(nx.DiGraph(EDGES)))


def test_a_node_whose_weights_have_no_inverse_in_float64():
    units = np.where(np.arange(40) == 1, 2.0**-1070, 1)[:, None]
    assert by_id(pagerank(EDGES * units)) == pytest.approx(networkx_scores(nx.DiGraph(EDGES)))


@pytest.mark.parametrize("alpha", [0.92, slow(0.999)])
def test_a_high_damping_costs_no_accuracy(alpha):
    G = np.array([[0.999, 0.001], [0, 1]])
    exact = np.linalg.solve(np.eye(2) - alpha * G.T, np.full(2, (1 - alpha) / 2))
    assert abs(pagerank(G, alpha).scores.compute() - exact).sum() < 7e-6
