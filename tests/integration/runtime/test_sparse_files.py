"""Sparse files that the nodes parse, in ranges of a few bytes, against other libraries' readers."""

import gzip
import os
import signal

import fsspec
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import cumulon as cm
from cumulon.api.detached import pack, unpack
from cumulon.runtime.durable.manifest import _v1_identity
from cumulon.runtime.protocol import Assemble, Parse
from cumulon.runtime.scheduler.tasks import shuffle
from cumulon.tiles.formats import limits
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster
from tests.unit.tiles.loading import dense, saved, source_of

SEEDS = [0, 1, *map(slow, range(2, 30))]
GENERAL = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture(autouse=True)
def on_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 0)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 100)


class Recording(SimulatedCluster):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.commands = []

    def send(self, command):
        self.commands.append(command)
        super().send(command)

    def sent(self, kind):
        return [command for command in self.commands if isinstance(command.work, kind)]


def computed(matrix, cluster=None, tile=7, **options):
    assert not source_of(matrix).on_driver
    cluster = cluster or SimulatedCluster(2, 1)
    return dense(cm.run(cm.Program(Y=matrix), cluster, tile=tile, **options)["Y"])


def untidy(path, rng, monkeypatch):
    """Other line ends, perhaps a BOM or gzip, and ranges of any size."""
    monkeypatch.setattr(limits, "BLOCK_BYTES", int(rng.integers(5, 300)))
    content = path.read_bytes().replace(b"\n", [b"\n", b"\r\n", b"\r"][rng.integers(3)])
    content = b"\xef\xbb\xbf" * rng.integers(2) + content[: len(content) - rng.integers(2)]
    if rng.random() < 0.25:
        return saved(path.parent, gzip.compress(content), f"{path.name}.gz")
    if rng.random() < 0.5:
        fsspec.filesystem("memory").pipe(url := f"memory://{path}", content)
        return url
    return saved(path.parent, content, path.name)


def triplets(folder, count=300, length=20):
    """With many repeats, whose sum depends on their order; and that sum."""
    rng, expected = np.random.default_rng(0), np.zeros((length, length))
    rows, columns = rng.integers(length, size=(2, count))
    values = rng.normal(size=count) * 10.0 ** rng.integers(-8, 8, count)
    np.add.at(expected, (rows, columns), values)
    lines = map("{} {} {!r}\n".format, rows, columns, values.tolist())
    return saved(folder, "".join(lines), "a.triplets"), expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_matrix_market_is_read_as_scipy_reads_it(symmetry, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, len(symmetry)])
    S = 1000 * sp.random_array((19, 19), density=0.2, rng=rng)
    S = {"general": S[:, :11], "symmetric": S + S.T, "skew-symmetric": S - S.T}[symmetry]
    field = rng.choice(["real", "integer", "pattern"])
    S = S.astype(int) if field == "integer" else S
    scipy.io.mmwrite(path := tmp_path / "a.mtx", S, "a comment", field, symmetry=symmetry)
    expected = dense(scipy.io.mmread(path))
    found = computed(cm.load(untidy(path, rng, monkeypatch)))
    np.testing.assert_array_equal(found, expected, strict=True)


def test_several_matrix_market_files_are_stacked(tmp_path):
    S = sp.random_array((9, 9), density=0.3, rng=0)
    parts = [(9 * S).astype(int), S + S.T, S[:4]]
    for number, part in enumerate(parts):
        scipy.io.mmwrite(tmp_path / f"part-{number}.mtx", part)
    assert np.array_equal(computed(cm.load(tmp_path)), sp.vstack(parts).toarray())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["positions", "far apart", "words"])
def test_edges_are_read_as_networkx_reads_them(kind, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, len(kind)])
    graph = nx.gnm_random_graph(18, 50, seed, directed=True)
    nx.add_cycle(graph, range(18))
    names = {"positions": int, "far apart": lambda n: (n - 3) * 7**19, "words": "né{}".format}
    graph = nx.relabel_nodes(graph, names[kind])
    nx.set_edge_attributes(graph, {edge: rng.normal() for edge in graph.edges}, "weight")
    data = [False, True, ["weight"]][rng.integers(3)]
    nx.write_edgelist(graph, path := tmp_path / "a.edges", delimiter=" \t"[seed % 2], data=data)
    G = cm.load(untidy(path, rng, monkeypatch), relabel=kind != "positions", header=False)
    expected = nx.to_numpy_array(graph, sorted(graph), weight="weight" if data else None)
    assert np.array_equal(computed(G), expected)
    assert kind == "positions" or G.row_labels.tolist() == sorted(graph)


@pytest.mark.parametrize("seed", SEEDS)
def test_svmlight_is_read_as_scikit_learn_reads_it(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    X, y = sp.random_array((40, 12), density=0.1, rng=rng, format="csr"), rng.integers(2, size=40)
    path = str(tmp_path / "a.svm")
    dump_svmlight_file(X, y, path, zero_based=bool(seed % 2), comment="c")
    X, y = load_svmlight_file(path, n_features=12, zero_based=bool(seed % 2))
    found = computed(cm.load(untidy(tmp_path / "a.svm", rng, monkeypatch), n_features=12))
    assert np.array_equal(found, np.column_stack([y, X.toarray()]))


@pytest.mark.parametrize("tile", [2**20, 999_983])
def test_entries_find_their_tiles_along_a_long_axis(tile, tmp_path):
    columns = np.add.outer(np.arange(1, 4) * tile, [-1, 0, 1]).ravel()
    S = sp.coo_array((columns, (columns % 2, columns)), (2, 3 * tile + 2))
    scipy.io.mmwrite(tmp_path / "a.mtx", S)
    found = cm.load(tmp_path / "a.mtx").compute(SimulatedCluster(2, 0), tile=tile)
    assert (found != S).nnz == 0


def test_a_quoted_line_break_is_never_a_cut(tmp_path):
    lines = [f'"user\n{n}","item\n\n{n % 5}",{n + 1}\n' for n in range(30)]
    path = saved(tmp_path, "user,item,rating\n" + "".join(lines))
    expected = pd.read_csv(path).pivot(index="user", columns="item", values="rating").fillna(0)
    R = cm.load(path, "triplets", relabel=True, delimiter=",")
    assert np.array_equal(computed(R), expected)
    assert (list(R.row_labels), list(R.column_labels)) == (list(expected.index), list(expected))


@pytest.mark.parametrize("most_entries", [2**20, 24])
def test_repeats_add_up_in_the_order_of_the_file(most_entries, tmp_path, monkeypatch):
    """With little room, a tile's entries are combined as they come."""
    monkeypatch.setattr(shuffle, "MAX_SORTED_ENTRIES", most_entries)
    path, expected = triplets(tmp_path, 400, 7)
    assert np.array_equal(computed(cm.load(path, duplicates="sum"), tile=4), expected)
    table = pd.DataFrame(np.loadtxt(path))
    last = table.groupby([0, 1]).last().unstack().fillna(0)
    assert np.array_equal(computed(cm.load(path, duplicates="last"), tile=4), last)
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 1000)
    assert np.array_equal(dense(cm.load(path, duplicates="sum").compute()), expected)


def test_a_tile_that_is_too_crowded_to_sort_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_SORTED_ENTRIES", 400)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1000)
    S = sp.random_array((600, 600), density=0.002, rng=0)
    scipy.io.mmwrite(tmp_path / "a.mtx", S)
    result = cm.run(cm.Program(Y=cm.load(tmp_path / "a.mtx")), SimulatedCluster(1, 0), tile=600)
    assert result.stats["restarts"] > 0
    assert np.array_equal(dense(result["Y"]), S.toarray())


def test_each_byte_is_parsed_once_and_the_pieces_are_freed(tmp_path):
    path, expected = triplets(tmp_path)
    cluster = Recording(2, 2)
    program = cm.Program(Y=-cm.load(path, duplicates="sum"))
    assert np.array_equal(cm.run(program, cluster, tile=3)["Y"].toarray(), -expected)
    parses = cluster.sent(Parse)
    spans = [part.stretch.span for command in parses for part in command.work.parts]
    assert sum(stop - start for start, stop in spans) == path.stat().st_size
    assert len({command.node for command in parses}) == 4
    assert any(~0 in command.drop for command in cluster.commands)


@pytest.mark.parametrize(("victim", "store"), [("t0", "nodes"), ("p1", "nodes"), ("t0", "bucket")])
@pytest.mark.parametrize("step", [7, slow(1)])
def test_a_loss_at_any_point_changes_no_bit(victim, store, step, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 500)
    path, expected = triplets(tmp_path, 200, 8)
    R, whole = cm.load(path, relabel=True, duplicates="sum"), Recording(2, 1)
    cm.run(cm.Program(Y=2 * R), whole, tile=3)
    for at in range(1, whole.events, step):
        cluster = Recording(2, 1, seed=at, losses={at: [victim]})
        found = cm.run(cm.Program(Y=2 * R), cluster, tile=3, store=store)["Y"]
        assert np.array_equal(found.toarray(), 2 * expected)
        # What the others have parsed is kept for as long as the tiles are not all made.
        if at < len(whole.sent(Parse)):
            assert len(cluster.sent(Parse)) < 2 * len(whole.sent(Parse))


def test_after_a_loss_only_the_parts_with_lost_entries_are_parsed(tmp_path):
    scipy.io.mmwrite(tmp_path / "a.mtx", S := sp.random_array((40, 9), density=0.4, rng=0).tocsr())
    program, whole = cm.Program(Y=2 * cm.load(tmp_path / "a.mtx")), Recording(2, 0)
    cm.run(program, whole, tile=10)
    loaded = len(whole.sent(Parse)) + len(whole.sent(Assemble))
    cluster = Recording(2, 0, losses={loaded: ["p1"]})
    assert np.array_equal(cm.run(program, cluster, tile=10)["Y"].toarray(), 2 * S.toarray())
    assert 1 < len(cluster.sent(Parse)) / len(whole.sent(Parse)) < 1.8


@pytest.mark.parametrize(
    ("head", "end", "options", "cause"),
    [
        (GENERAL + "60 60 52\n", "1 1 x\n2 2 y\n", {}, "line 53 is not one real.*'1 1 x'"),
        (GENERAL + "60 60 51\n", "61 1 1\n", {}, "Line 53: Row index out of bounds"),
        (GENERAL + "60 60 51\n", "", {}, "should have 51 entries, and has 50"),
        (GENERAL + "60 60 51\n", f"1 1 {2**53 + 1}\n", {}, "would change as float64"),
        (GENERAL.replace("general", "symmetric") + "60 60 51\n", "1 7 1\n", {}, "both triangles"),
        (
            GENERAL.replace("real", "integer") + "60 60 51\n",
            f"9 1 {2**63 - 1}\n",
            {},
            "the sum does not fit",
        ),
        ("", "7 1.0 3\n", {"format": "triplets"}, r"line 51: the pair \(7, 1.0\) is repeated"),
        ("", "7 1 3\n", {"format": "edges", "relabel": True}, r"line 51: the pair \(7, 1\)"),
    ],
)
def test_a_fault_that_only_the_nodes_see_fails_the_run(head, end, options, cause, tmp_path):
    lines = "".join(f"{n} 1 2\n" for n in range(1, 51))
    matrix = cm.load(saved(tmp_path, head + lines + end, "a.mtx"), **options)
    with pytest.raises(cm.CumulonError, match=rf"a\.mtx.*{cause}"):
        computed(matrix, tile=30)


def test_a_fault_in_the_first_lines_is_found_by_load(tmp_path):
    with pytest.raises(ValueError, match=r"line 3 .*1,5"):
        cm.load(saved(tmp_path, GENERAL + "9 9 50\n" + "1 1 1,5\n" * 50, "a.mtx"))


def test_the_run_warns_of_repeated_edges(tmp_path):
    G = cm.load(saved(tmp_path, "0 1\n1 2\n" * 40, "a.edges"))
    with pytest.warns(RuntimeWarning, match="78 repeated edges, counted once"):
        assert computed(G, tile=2).sum() == 2


def test_a_file_that_has_changed_fails_the_run(tmp_path):
    G = cm.load(path := saved(tmp_path, "0 1\n1 2\n", "a.edges"))
    path.write_text("0 1\n1 2\n2 0\n")
    with pytest.raises(ValueError, match="has changed since it was loaded"):
        computed(G)


def test_it_is_planned_sent_to_a_head_node_and_known_to_old_work_directories(tmp_path, monkeypatch):
    path, expected = triplets(tmp_path)
    R = cm.load(path, duplicates="sum")
    assert np.array_equal(dense(cm.run(unpack(pack(cm.Program(Y=R))))["Y"]), expected)
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 1000)
    assert _v1_identity(source_of(R)) == source_of(cm.load(path, duplicates="sum")).identity()
    path.unlink()
    assert "20 x 20" in str(cm.explain(cm.Program(Y=R @ R)))


@pytest.mark.parametrize("held_entries", [0, 1000])
def test_parquet_edges_and_triplets(held_entries, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", held_entries)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(9, size=(90, 3)), columns=["stars", "film", "who"])
    table = table.assign(name=pd.Categorical(table.who.astype(str)), when=pd.Timestamp(0))
    for number in range(2):
        table[number::2].to_parquet(tmp_path / f"part-{number}.parquet", row_group_size=10)
    saved(tmp_path, "about", "README.md")
    expected = table.pivot_table("stars", "name", "film", "sum", observed=True).fillna(0)
    chosen = {"columns": ["name", "film", "stars"], "duplicates": "sum"}
    R = cm.load(tmp_path, "triplets", relabel=True, **chosen)
    assert np.array_equal(dense(R.compute(tile=4)), expected)
    assert (list(R.row_labels), list(R.column_labels)) == (list(expected.index), list(expected))
    table[["film", "who"]].set_axis(["target", "source"], axis=1).to_parquet(tmp_path / "g.pq")
    G = cm.load(tmp_path / "g.pq", "edges", duplicates="sum")
    assert np.array_equal(dense(G.compute(tile=4)), pd.crosstab(table.who, table.film))


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"u": [0, None], "v": [1, 1]}, {}, "row 1, column 'u': an id is missing"),
        ({"u": [0, 0.5], "v": [1, 1]}, {}, "row 1, column 'u': the id 0.5"),
        ({"u": [0, -1], "v": [1, 1]}, {}, "row 1: the id '-1'.*relabel=True"),
        ({"u": ["a", ""], "v": ["b", "a"]}, {"relabel": True}, "row 1: an id is empty"),
        ({"u": [0, 0], "v": [1, 1], "w": [1, 2]}, {}, r"row 1: the pair \(0, 1\) is repeated"),
        ({"u": [0], "v": [1], "w": [2**53 + 1]}, {}, "row 0, column 'w'.*would change"),
        ({"u": [0], "v": [1], "w": ["road"]}, {}, "row 0, column 'w': 'road' is not a number"),
        ({"u": [0], "v": [1], "time": [5]}, {}, "'time'.*columns="),
        ({"u": [0], "v": [[1, 2]]}, {}, "'v'.*list"),
        ({"u": [0]}, {}, "needs two ids"),
        ({"u": [0], "v": [1]}, {"columns": ["u", "x"]}, "no column 'x'"),
        ({"u": [0], "v": [1]}, {"header": True}, "header= applies to text"),
    ],
)
def test_a_bad_parquet_edge_list_is_refused(columns, options, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 1000)
    pd.DataFrame(columns).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(cm.CumulonError, match=cause) as raised:
        cm.load(tmp_path / "a.parquet", "edges", **options)
    assert "a.parquet" in str(raised.value)


@pytest.mark.slow
def test_nodes_read_a_bucket_once_and_the_driver_only_its_start(s3_proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 2**16)
    scipy.io.mmwrite(tmp_path / "a.mtx", S := sp.random_array((500, 500), density=0.1, rng=0))
    url, nbytes = f"{s3_proxy.new_bucket(tmp_path)}/a.mtx", (tmp_path / "a.mtx").stat().st_size
    assert np.array_equal(computed(cm.load(url), tile=100), S.toarray())
    assert nbytes < s3_proxy.total("GET").bytes_read < 1.3 * nbytes


@pytest.mark.slow
def test_real_nodes_survive_a_kill_while_parsing_and_a_file_out_of_their_reach(
    tmp_path, monkeypatch
):
    path, expected = triplets(tmp_path, 2000)
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}.triplets", path.read_bytes())
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        with pytest.warns(RuntimeWarning, match="passes through this computer"):
            relayed = computed(cm.load(url, relabel=True, duplicates="sum"), cluster)
        assert np.array_equal(relayed, expected)
        victims = {node.address: node.pid for node in cluster.nodes if node.role == "transient"}

        def parsed(self, span, groups, node, event, parsed=shuffle.Shuffle._parsed):
            parsed(self, span, groups, node, event)
            if node in victims:
                os.kill(victims.pop(node), signal.SIGKILL)

        monkeypatch.setattr(shuffle.Shuffle, "_parsed", parsed)
        R = cm.load(path, relabel=True, duplicates="sum")
        result = cm.run(cm.Program(Y=R), cluster, tile=7)
    assert (victims, result.stats["hits"]) == ({}, 1)
    assert np.array_equal(result["Y"].toarray(), expected)
