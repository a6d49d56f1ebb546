import gzip

import networkx as nx
import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

import cumulon as cm
from cumulon.tiles.formats import limits
from cumulon.tiles.formats.text import blocks
from tests.unit.tiles.loading import assert_holds, dense, load_quietly, saved, source_of

CHAIN = [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
WEIGHTED = [[0, 2.5, 0], [0, 0, 1], [0, 0, -3]]


def test_an_edge_list_by_raw_id_or_relabelled(tmp_path):
    path = saved(tmp_path, "# c\r\n10\t20\r\n20\t70\r\n70\t70\r\n", "a.txt")
    with pytest.warns(RuntimeWarning, match="gaps.*relabel=True"):
        raw = dense(cm.load(path, "edges").compute())
    assert raw.shape == (71, 71)
    assert np.argwhere(raw).tolist() == [[10, 20], [20, 70], [70, 70]]
    closed = load_quietly(path, "edges", relabel=True)
    assert dense(closed.compute()).tolist() == CHAIN
    assert closed.row_labels.tolist() == closed.column_labels.tolist() == [10, 20, 70]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0 1\n1 2\n2 2", {}, CHAIN),
        ("\ufeff% c\n 0  1 \n\n1\t2\n# c\n2\t2 # a loop\n", {}, CHAIN),
        ("source,target\n0,1\n1,2\n,\n2,2\n", {}, CHAIN),
        ("My graph\n\nfrom;to\n0;1;\n1;2;\n2;2;\n", {}, CHAIN),
        ("target,source\n1,0\n2,1\n2,2\n", {}, CHAIN),
        (",u,v\n0,0,1\n1,1,2\n2,2,2\n", {}, CHAIN),
        ("0.0e+00 1.0e+00\n1.0 2.0\n2 2\n", {}, CHAIN),
        ("0 1 99\n1 2 98\n2 2 97\n", {"columns": (0, 1)}, CHAIN),
        ("ann bob\nbob cy\ncy cy\n", {"relabel": True}, CHAIN),
        ('Source,Target\n"a, b",b c\nb c,d\nd,d\n', {"relabel": True}, CHAIN),
        ("a b\tb c\nb c\td\nd\td\n", {"relabel": True}, CHAIN),
        ("-5 9\n9 10\n10 10\n", {"relabel": True}, CHAIN),
        ("0 1 2.5 1700\n1 2 1 1701\n2 2 -3 1702\n", {}, WEIGHTED),
        ("0 1 2,5\n1 2 1,0\n2 2 -3,0\n", {"delimiter": " "}, WEIGHTED),
        ("0;1;2,5\n1;2;1\n2;2;-3\n", {}, WEIGHTED),
        ("Source,Target,Type,Weight\n0,1,D,2.5\n1,2,D,1\n2,2,D,-3\n", {}, WEIGHTED),
        ("id,source,target\n7,0,1\n8,1,2\n9,2,2\n", {}, CHAIN),
        ("user1 user2\nuser2 user3\nuser3 user3\n", {"relabel": True}, CHAIN),
        ("boss aide\nx y\ny z\nz z\n", {"relabel": True, "columns": ["boss", "aide"]}, CHAIN),
        ("#u v\n5 6\n6 7\n7 7\n", {"relabel": True}, CHAIN),
        ("My graph\n0 1 2.5\n1 2 1\n2 2 -1\n2 2 -2\n", {"duplicates": "sum"}, WEIGHTED),
        ("0 1\n0 1\n", {"duplicates": "sum"}, [[0, 2], [0, 0]]),
        ("# no edges\n", {}, np.empty((0, 0))),
    ],
)
def test_edge_lists_as_users_save_them(text, options, expected, tmp_path):
    path = saved(tmp_path, gzip.compress(text.encode()), "a.edges.gz")
    assert_holds(load_quietly(path, **options), expected)


def test_an_edge_list_as_networkx_writes_it(tmp_path):
    graph = nx.DiGraph([(0, 1, {"weight": 2.5}), (1, 2), (2, 2, {"weight": -3})])
    nx.write_edgelist(graph, tmp_path / "a.edgelist")
    assert_holds(load_quietly(tmp_path / "a.edgelist"), WEIGHTED)


@pytest.mark.parametrize("delimiter", " ,\t")
def test_networkx_attributes_beside_the_weight(delimiter, tmp_path):
    graph = nx.DiGraph()
    graph.add_edge(0, 1, name="a, {b}", weight=np.float64(2.5))
    graph.add_edge(1, 2, k=7)
    graph.add_edge(2, 2, weight=-3, heavy_weight=9)
    nx.write_edgelist(graph, tmp_path / "a.edgelist", delimiter=delimiter)
    assert_holds(load_quietly(tmp_path / "a.edgelist"), WEIGHTED)


def test_a_relabelled_edge_list_with_several_attributes(tmp_path):
    path = saved(tmp_path, "1 2 {'weight': 2, 'k': 1}\n2 3 {'weight': 5, 'k': 1}\n")
    matrix = load_quietly(path, "edges", relabel=True)
    assert_holds(matrix, [[0, 2, 0], [0, 0, 5], [0, 0, 0]])
    assert matrix.row_labels.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("007 7\n7 8\n", ["007", "7", "8"]),
        ("01 02\n02 03\n", ["01", "02", "03"]),
        ("1e3 1000\n+7 7\n", ["+7", "1000", "1e3", "7"]),
        ('5 6"\n5" 6"\n', ["5", '5"', '6"']),
        ('a, "b"\nb, "a"\n', ["a", "b"]),
        ("x 1\n\ny z\n1 2\n2 3\n3 1\n", ["1", "2", "3", "x", "y", "z"]),
        ("reader;isbn\n7;03X\n8;12\n9;13\n", ["03X", "12", "13", "7", "8", "9"]),
        ("0 1\n-0 1\n", ["-0", "0", "1"]),
        (f"{2**53} {2**53 + 1}\n", [2**53, 2**53 + 1]),
        (f"{2**64} {2**64 + 1}\n", [str(2**64), str(2**64 + 1)]),
        ("1 2.0\n2 3.0\n", [1, 2, 3]),
        ("1e+05 2\n2 1e+05\n", [2, 100_000]),
    ],
)
def test_ids_are_never_merged_or_respelled(text, labels, tmp_path):
    matrix = load_quietly(saved(tmp_path, text), "edges", relabel=True)
    assert matrix.row_labels.tolist() == labels


def test_doubts_about_an_edge_list_are_warnings(tmp_path):
    for text, warning in [
        ("a b\nb A\n", "look alike, such as 'A', 'a'"),
        ("a \xe9\na e\u0301\n", "look alike"),
        ("1 2\n1.0 2\n", "look alike, such as '1', '1.0'"),
    ]:
        with pytest.warns(RuntimeWarning, match=warning):
            assert cm.load(saved(tmp_path, text), "edges", relabel=True).shape == (3, 3)
    with pytest.warns(RuntimeWarning, match="1 repeated edge, counted once"):
        assert_holds(cm.load(saved(tmp_path, "0 1\n0 1\n"), "edges"), [[0, 1], [0, 0]])


@pytest.mark.parametrize(
    "text",
    [
        "userId,movieId,rating,timestamp\n7,30,4.5,964982703\n9,20,3,964981247\n7,20,1,9649\n",
        "user,item,timestamp,rating\n7,30,964982703,4.5\n9,20,964981247,3\n7,20,9649,1\n",
        "timestamp,rating,movieId,userId\n964982703,4.5,30,7\n964981247,3,20,9\n9649,1,20,7\n",
        "7::30::4.5::964982703\n9::20::3::964981247\n7::20::1::9649\n",
        "7\t30\t4.5\t964982703\n9\t20\t3\t964981247\n7\t20\t1\t9649\n",
    ],
)
def test_ratings_are_relabelled_on_each_axis(text, tmp_path):
    matrix = load_quietly(saved(tmp_path, text), "triplets", relabel=True)
    assert_holds(matrix, [[1, 4.5], [3, 0]])
    assert (matrix.row_labels.tolist(), matrix.column_labels.tolist()) == ([7, 9], [20, 30])
    assert load_quietly(tmp_path / "a.csv", "triplets").shape == (10, 31)


@pytest.mark.parametrize(("duplicates", "value"), [("sum", 7), ("last", 5)])
def test_repeated_triplets(duplicates, value, tmp_path):
    path = saved(tmp_path, "0 1 2\n0 0 1\n0 1 5\n")
    assert_holds(load_quietly(path, "triplets", duplicates=duplicates), [[1, value]])


def test_the_parts_of_an_edge_list_make_one_graph(tmp_path):
    saved(tmp_path, "a,b\n5,6\n", "part-0")
    saved(tmp_path, "a,b\n6,7\n7,7\n", "part-1")
    assert_holds(load_quietly(tmp_path, "edges", relabel=True), CHAIN)


@pytest.mark.parametrize("zero_based", [True, False])
def test_svmlight_as_scikit_learn_writes_it(zero_based, tmp_path):
    table = np.array([[1, 0.5, 0, 2], [0, 0, 0, 0], [-1, 0, 3e-9, 0]])
    path = str(tmp_path / "a.svm")
    dump_svmlight_file(
        table[:, 1:], table[:, 0], path, zero_based=zero_based, comment="c", query_id=[1, 1, 2]
    )
    assert_holds(load_quietly(path), table)


def test_svmlight_puts_a_feature_in_the_same_column_of_every_file(tmp_path):
    train = saved(tmp_path, "1 0:5 1:6 2:7", "train.svm")
    test = saved(tmp_path, "1 1:6 2:7", "test.svm")
    with pytest.raises(ValueError, match="zero_based"):
        cm.load(train, n_features=3)
    assert_holds(load_quietly(train, n_features=3, zero_based=True), [[1, 5, 6, 7]])
    assert_holds(load_quietly(test, n_features=3, zero_based=True), [[1, 0, 6, 7]])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("\ufeff+1\t3:2  1:.5 # c\r\n\r\n-1 \r\n", {}, [[1, 0.5, 0, 2], [-1, 0, 0, 0]]),
        ("1 1:5", {"zero_based": True}, [[1, 0, 5]]),
        ("1 1:5", {"n_features": 3}, [[1, 5, 0, 0]]),
        ("1\n0\n", {}, [[1], [0]]),
    ],
)
def test_svmlight_as_users_save_it(text, options, expected, tmp_path):
    matrix = load_quietly(saved(tmp_path, text), "svmlight", **options)
    assert_holds(matrix, expected)
    assert source_of(matrix).array.has_canonical_format


@pytest.mark.parametrize(
    ("format", "text", "options", "cause"),
    [
        ("edges", "0 1\n1 2\n3", {}, "line 3 has 1 cell"),
        ("edges", "5\n0 1\n1 2\n", {}, "line 1 has 1 cell.*skip_rows="),
        ("edges", "# c\n0 1\n\n1 x\n1 2\n2 2\n", {}, "line 4: the id 'x'.*relabel=True"),
        ("edges", "0 1\n-1 2\n", {}, "line 2: the id '-1'"),
        ("edges", "0 1\n1.5 2\n", {}, "line 2: the id '1.5'"),
        ("edges", "3,1\n,2\n", {"relabel": True}, "line 2: an id is empty"),
        ("edges", "3,1\nNA,2\n", {"relabel": True}, "line 2: an id is missing"),
        ("edges", "3,1\n#REF!,2\n", {"relabel": True}, "line 2 .*#REF!"),
        ("edges", "3,1\n#N/A,2\n", {}, "line 2: the id '#N/A'"),
        ("edges", "boss aide\nx y\n", {"relabel": True}, "line 1 .*header="),
        ("edges", "node1 node2\nnode3 node4\n", {"relabel": True}, "line 1 .*header="),
        ("edges", "from to\nto be\n", {"relabel": True}, "line 1 .*header="),
        ("edges", "a b\n1 2\n2 3\n3 a\n", {"relabel": True}, "line 1 .*header="),
        ("edges", "1 2 0,5\n2 3 1,5\n", {"relabel": True}, "line 2 .*delimiter=' '"),
        ("edges", "My graph\nu v\n5 6\n6 7\n", {"relabel": True}, "line 1 .*header="),
        ("edges", '"V1" "V2"\n"1" 5 6\n"2" 6 7\n', {}, "column 0 .*index or an id.*columns="),
        ("edges", "0 1\n0x1 2\n2 2\n", {}, "line 2: the id '0x1'"),
        ("edges", "0 1\nnan 2\n", {}, "line 2: the id 'nan'"),
        ("edges", "0 1\n1 1e30\n", {}, "line 2: the id '1e30'"),
        ("edges", "x,0,1\n5,6,7\n", {"relabel": True}, "line 1 .*header="),
        ("edges", "0,1\n5,6\n", {}, "line 1 .*header="),
        ("triplets", "0,1,2\n5,6,0.5\n", {}, "line 1 .*header="),
        ("edges", "a b\nb c\n#tag a\n", {"relabel": True}, "line 3 .*comment or an entry"),
        ("edges", "u,v\n1,2\n3,4\nu,v\n5,6\n", {"relabel": True}, "line 1 .*header="),
        ("edges", "u,v\n1,2\nu,v\n", {"relabel": True, "header": True}, "line 3: .*repeated"),
        ("edges", "ann\nann bob\nbob cy\n", {"relabel": True}, "line 1 has 1 cell"),
        ("edges", "id,u,v\n0,5,6\n1,6,7\n", {}, "column 0 .*index or an id.*columns="),
        ("edges", "0 1 2\n1 2 {'weight': 'x'}\n", {}, "line 2.*not a number"),
        ("edges", "0 1 2\n1 2 {'a': {'weight': 3}}\n", {}, "line 2.*not a number"),
        ("edges", "0 x\n1 2\n", {}, "line 1 .*header=True"),
        ("edges", "0 99999999999\n", {}, "limit.*relabel=True"),
        ("edges", "u,v,time\n0,1,1700\n", {}, "'time'.*columns="),
        ("edges", "0 1 2\n0 1 3\n", {}, r"line 2: the pair \(0, 1\) is repeated"),
        ("triplets", "r c v\n0 1 2\n0 1 2\n", {}, "line 3.*duplicates='sum'"),
        ("triplets", "0 1\n", {}, "a row, a column and a value"),
        ("triplets", "0 1 2\n0 2 3\n1 1 x\n", {}, "line 3, column 2: 'x'"),
        ("svmlight", "1 1:2\n\n1 2:x\n", {}, "line 3: .*index:value.*'2:x'"),
        ("svmlight", "1 1:2\n1 2:", {}, "line 2: .*'2:'"),
        ("svmlight", "1,2 1:2\n", {}, "line 1: .*one label.*'1,2 "),
        ("svmlight", "1 1:2\n1 2:1 1:1 2:3\n", {}, "line 2: the index 2 is repeated"),
        ("svmlight", "1 0:2\n", {"zero_based": False}, "line 1.*index 0"),
        ("svmlight", "1 1:2\n1 0:2\n", {}, "line 2.*index 0.*zero_based=True"),
        ("svmlight", "1 5:2\n", {"n_features": 4}, "5 features"),
        ("svmlight", "1 99999999999:2\n", {}, "limit"),
    ],
)
def test_a_bad_line_is_reported_with_its_place(format, text, options, cause, tmp_path):
    with pytest.raises(cm.CumulonError, match=cause) as raised:
        cm.load(saved(tmp_path, text, "a.txt"), format, **options)
    assert "a.txt" in str(raised.value)


@pytest.mark.parametrize(
    ("format", "line"), [("triplets", "{0} {0} 1\n"), ("edges", "{0} {0}\n"), ("svm", "1 1{0}:1\n")]
)
def test_lines_are_counted_across_blocks(format, line, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 50)
    text = "# c\n" * 30 + "".join(map(line.format, range(100)))
    assert load_quietly(saved(tmp_path, text), format).shape[0] == 100
    with pytest.raises(ValueError, match="line 131"):
        cm.load(saved(tmp_path, text + line.format("x")), format)


@pytest.mark.parametrize("format", ["mtx", "edges", "triplets", "svmlight"])
def test_a_line_without_end_is_refused(format, monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "MAX_LINE_CHARS", 1000)
    with pytest.raises(ValueError, match=r"a\.gz.*a line of more than"):
        cm.load(saved(tmp_path, gzip.compress(b"1 " * 1000), "a.gz"), format)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('"V1" "V2"\n"1" 5 6\n"2" 6 7\n"3" 7 7\n', {"columns": ["V1", "V2"]}),
        ('"V1" "V2"\n"1" 5 6\n"2" 6 7\n"3" 7 7\n', {"columns": (1, 2)}),
        ("from\tto\tweight\n4\ta\tb\t1\n2\tb\tc\t1\n9\tc\tc\t1\n", {}),
    ],
)
def test_the_row_names_that_r_writes_are_not_taken_for_ids(text, options, tmp_path):
    assert_holds(load_quietly(saved(tmp_path, text, "a.edges"), relabel=True, **options), CHAIN)
