import networkx as nx
import numpy as np
import pytest
from scipy import io, sparse

import cumulon as cm
from cumulon.algorithms import connected_components, greedy_color, shortest_paths, triangles
from cumulon.algorithms._graphs import coloring
from tests.support.marks import seeds, slow
from tests.unit.algorithms.support import computed, program_of


def random_graph(seed, n=90, entries=260):
    """Directed, with hubs, self-loops, isolated nodes, and stored zeros and negative weights."""
    rng = np.random.default_rng(seed)
    ends = (0.9 * n * rng.random((2, entries)) ** 2).astype(int)
    ends[0, :3] = ends[1, :3]
    ends = np.unique(ends, axis=1)
    return sparse.csr_array((rng.integers(-1, 3, ends.shape[1]) * 1.0, ends), shape=(n, n))


def simple_graph(G):
    graph, entries = nx.empty_graph(G.shape[0]), sparse.coo_array(G)
    graph.add_edges_from((i, j) for i, j in np.transpose(entries.coords).tolist() if i != j)
    return graph


def assert_as_networkx(G, graph, **options):
    """`graph` has its nodes in the order of G's rows."""
    colors, n_colors, counts = cm.compute(*greedy_color(G)[:2], triangles(G).counts, **options)
    assert dict(zip(graph, colors.tolist(), strict=True)) == nx.greedy_color(graph)
    assert n_colors == colors.max() + 1
    assert dict(zip(graph, counts.tolist(), strict=True)) == nx.triangles(graph)


@pytest.mark.parametrize(
    ("seed", "tile"), [(0, None), (1, 50), *(slow(seed, 31) for seed in range(2, 8))]
)
def test_random_graphs_match_networkx(seed, tile):
    G = random_graph(seed)
    assert G.diagonal().any() and not G.data.all()
    assert_as_networkx(G, simple_graph(G), tile=tile)


@pytest.mark.parametrize("none", [np.inf, slow(np.nan)])
def test_a_dense_matrix_has_no_edge_at_zero_infinity_or_nan(none):
    G = random_graph(0, 20, 90).toarray()
    assert_as_networkx(np.where(G == 2, none, G), simple_graph(G * (G != 2)))


@pytest.mark.parametrize("G", [np.ones((1, 1)), sparse.csr_array((70, 70))])
def test_a_graph_without_edges_has_one_colour_and_no_triangle(G):
    assert_as_networkx(G, simple_graph(G))


@pytest.mark.parametrize("name", ["bcspwr10.mtx", slow("cryg2500.mtx"), slow("bcsstk13.mtx")])
def test_shared_matrices_match_networkx(name, shared):
    path = shared / "matrices" / name
    assert_as_networkx(cm.load(path), simple_graph(io.mmread(path)))


@pytest.mark.slow
def test_wiki_votes_match_networkx_by_original_id(shared):
    path = shared / "matrices" / "Wiki-Vote.txt"
    G = cm.load(path, "edges", relabel=True)
    graph = nx.empty_graph(triangles(G).ids.compute().tolist())
    graph.add_edges_from(nx.read_edgelist(path, nodetype=int).edges)
    assert_as_networkx(G, graph)


def test_text_ids_and_zero_weights_of_a_file_are_kept(tmp_path):
    (tmp_path / "g.edges").write_text("oak elm 0\nelm ash 2\nash oak 1\noak yew 0\nyew yew 1\n")
    G = cm.load(tmp_path / "g.edges", relabel=True)
    graph = nx.empty_graph(G.row_labels.tolist())
    graph.add_edges_from([("oak", "elm"), ("elm", "ash"), ("ash", "oak"), ("oak", "yew")])
    assert_as_networkx(G, graph)
    for result in (greedy_color(G).colors, triangles(G).counts):
        assert result.row_labels.tolist() == list(graph)


@pytest.mark.parametrize("graph", [nx.path_graph(3000), slow(nx.grid_2d_graph(150, 150))])
def test_a_bipartite_graph_gets_two_colours_at_once(graph):
    edges = nx.to_scipy_sparse_array(graph, format="coo")
    found = computed(greedy_color(sparse.triu(edges) + sparse.eye_array(len(graph))))
    assert (found.n_colors, found.n_iter) == (2, 1) and set(found.colors) == {0, 1}
    assert (found.colors[edges.row] != found.colors[edges.col]).all()


def mesh_with_diagonals(height, width):
    down, across = (
        sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(n, n)) for n in (height, width)
    )
    mesh = sparse.kron(down, across, "csr")
    mesh.eliminate_zeros()
    return mesh


@pytest.mark.parametrize(
    ("G", "tile"),
    [
        (mesh_with_diagonals(240, 3), 400),
        slow(mesh_with_diagonals(900, 3), 1000),
        slow(mesh_with_diagonals(200, 200), 9000),
        slow(nx.to_scipy_sparse_array(nx.cycle_graph(100_001)), None),
    ],
)
def test_long_chains_of_equal_degrees_match_networkx_in_few_rounds(G, tile):
    colors, _, _, n_iter = cm.compute(*greedy_color(G), tile=tile)
    assert dict(enumerate(colors)) == nx.greedy_color(simple_graph(G))
    assert n_iter < 2 * coloring.PLAIN_ROUNDS


@pytest.mark.parametrize("seed", seeds(8, quick=1))
def test_sweeping_tiles_changes_no_colour(seed, monkeypatch):
    monkeypatch.setattr(coloring, "PLAIN_ROUNDS", 0)
    G = random_graph(seed, entries=260 + 400 * (seed % 4))
    colors = greedy_color(G).colors.compute(tile=(31, 50)[seed % 2])
    assert dict(enumerate(colors)) == nx.greedy_color(simple_graph(G))


@pytest.mark.parametrize("algorithm", [greedy_color, triangles])
def test_a_graph_must_be_square(algorithm):
    with pytest.raises(ValueError, match="must be square"):
        algorithm(np.ones((2, 3)))


ITERATIVE = [greedy_color, connected_components, lambda G, **given: shortest_paths(G, 0, **given)]
BILLION_EDGES = cm.placeholder((60_000_000, 60_000_000), 1e9 / 60_000_000**2)


@pytest.mark.parametrize("algorithm", ITERATIVE)
def test_a_deadline_allows_for_twice_the_estimate_or_for_the_count_given(algorithm):
    guessed, told = (
        program_of(algorithm(BILLION_EDGES, **given)).template.loops[-1]
        for given in ({}, {"expected_iter": 9})
    )
    assert 2 * guessed.expected_iter == guessed.deadline_iter < guessed.max_iter
    assert told.expected_iter == told.deadline_iter == 9


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [greedy_color, triangles])
def test_a_billion_edges_are_planned_with_a_deadline(algorithm):
    options = {"machine": "r5.4xlarge", "primary": 0, "max_transient": 16, "simulations": 100}
    program = program_of(algorithm(BILLION_EDGES))
    assert max(matrix.nbytes for matrix in program.template.matrices) < 50e9
    advice = cm.optimize(program, deadline="24h", **options)
    assert advice.expected_hours < 24
