import networkx as nx
import numpy as np
import pytest

import cumulon as cm
from cumulon.algorithms import pagerank
from tests.algorithms.support import STORAGES, computed, counts, program_of

EDGES = counts(40, 40) * (np.arange(40) % 5 > 0)[:, None]
"""Every fifth node dangles."""


def by_id(result):
    scores, ids = cm.compute(result.scores, result.ids)
    return dict(zip(ids.tolist(), scores.tolist(), strict=True))


@pytest.mark.parametrize("store", STORAGES)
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
    expected = nx.pagerank(nx.DiGraph(EDGES), **options)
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
    expected = nx.pagerank(graph, personalization={"elm": 1})
    assert dict(zip(G.row_labels[ids], scores, strict=True)) == pytest.approx(expected)


def test_ids_with_gaps_reach_a_derived_graph_and_match_a_plan_without_data(tmp_path):
    (tmp_path / "links.edges").write_text("10 30\n30 70\n10 70\n70 90\n")
    G = cm.load(tmp_path / "links.edges", relabel=True)
    expected = nx.pagerank(nx.read_edgelist(tmp_path / "links.edges", nodetype=int))
    assert by_id(pagerank(G + G.T, nodelist=G.row_labels)) == pytest.approx(expected)
    planned, real = (program_of(pagerank(g)).template for g in (cm.placeholder((4, 4), 0.1), G))
    assert planned.fingerprint == real.fingerprint


def test_wiki_votes_by_original_id(shared):
    path = shared / "matrices" / "Wiki-Vote.txt"
    scores = by_id(pagerank(cm.load(path, "edges", relabel=True)))
    expected = nx.pagerank(nx.read_edgelist(path, create_using=nx.DiGraph, nodetype=int))
    assert scores == pytest.approx(expected, rel=1e-12)
    assert max(scores, key=scores.get) == 4037
