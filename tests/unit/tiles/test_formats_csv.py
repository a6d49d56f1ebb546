import gzip
import pickle

import numpy as np
import pandas as pd
import pytest

import cumulon as cm
from cumulon.tiles.formats.text import csv_source, delimited
from tests.support.marks import slow
from tests.unit.tiles.loading import assert_holds, load_quietly, saved, source_of, streamed

CLEAN = "a,b,c\n1.5,-2,300\n4,0.25,6\n7,8,9.75\n"
BARE = CLEAN.partition("\n")[2]
VALUES = [[1.5, -2, 300], [4, 0.25, 6], [7, 8, 9.75]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
NAN = np.nan


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n  \n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";\t"),
        CLEAN.replace(",", "   ").replace("\n", "\n "),
        CLEAN.replace("\n", ",\n"),
        "a,b,c\n" + BARE.replace("\n", ",\n"),
        "a,b,c,\n" + BARE,
        "".join(f",{line}\n" for line in CLEAN.split()),
        '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
        CLEAN.replace("-", "\N{MINUS SIGN}").replace("300", "+3E2"),
        GERMAN,
        "sep=;\n" + GERMAN,
        "Results of 2024\n" + GERMAN,
        "Results, final;;\n;;\n" + GERMAN,
        "Results\nMade,2024\n\n" + CLEAN,
        "# made by hand\n" + CLEAN + "# the end\n",
        "# a,b,c\n" + BARE,
        'a,b,c\n"1,5",-2,300\n4,"0,25",6\n7,8,"9,75"\n',
    ],
)
def test_a_csv_as_users_save_it(text, tmp_path):
    zipped = saved(tmp_path, gzip.compress(text.encode()), "a.CSV.gz")
    for path in (saved(tmp_path, text), zipped):
        matrix = load_quietly(path)
        assert_holds(matrix, VALUES, tile=2)
        assert (matrix.column_labels.tolist(), matrix.row_labels) == (["a", "b", "c"], None)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (BARE, {}, VALUES),
        ("Results\n" + BARE, {}, VALUES),
        ("Results,,\n" + BARE, {}, VALUES),
        ("1\n2\n", {}, [[1], [2]]),
        ("my value\n1\n", {}, [[1]]),
        ("1,2\n", {}, [[1, 2]]),
        ("a,b\n", {}, np.empty((0, 2))),
        ("a,b\nTrue,nan\nFalse,-inf\n", {}, [[1, NAN], [0, -np.inf]]),
        ('"a\nb",c\n1,2\n', {}, [[1, 2]]),
        ("x\n1,5\n2,5\n", {"decimal": ","}, [[1.5], [2.5]]),
        ("x\n1,5\n2,5\n", {"delimiter": ","}, [[1, 5], [2, 5]]),
        ("1,5\n2,5\n", {"format": "tsv"}, [[1.5], [2.5]]),
        ('a,b\n"1,234.5",2\n', {"thousands": ","}, [[1234.5, 2]]),
        ("a;b\n1.234;2,5\n", {"thousands": "."}, [[1234, 2.5]]),
        ("a;b\n1 234,5;2\n", {"thousands": " ", "decimal": ","}, [[1234.5, 2]]),
        ('a,b\n0.5,"1,234"\n"1,234.5",2\n', {}, [[0.5, 1234], [1234.5, 2]]),
        ("0.045,1.001\n", {}, [[0.045, 1.001]]),
        ("a;b\n1.234.567;2,5\n", {}, [[1234567, 2.5]]),
        ("a;b\n1\xa0234,5;2\n", {}, [[1234.5, 2]]),
        (",a\n# of rooms,1\nx,2\n", {}, [[1], [2]]),
        ("0,1\n0.5,2\n", {"header": True}, [[0.5, 2]]),
        ("0,1\n0.5,2\n", {"header": False}, [[0, 1], [0.5, 2]]),
        ("a,7\n1,2\n", {"header": True}, [[1, 2]]),
        ("a,b\nm,s\n1,2\n", {"skip_rows": 2}, [[1, 2]]),
        ('n,a,b\n"x,\ny",1,2\nz,3,4\n', {"columns": ["b", "a"]}, [[2, 1], [4, 3]]),
        ("x,1,2\nz,3,4\n", {"columns": slice(1, None)}, [[1, 2], [3, 4]]),
        ("n,2019,2020\nx,1,2\n", {"columns": [1, -1], "header": True}, [[1, 2]]),
        ("n,2019,2020\nx,1,2\n", {"columns": ["2020"]}, [[2]]),
        ("a,b\n,\n1,2\n", {"keep_empty_rows": False}, [[1, 2]]),
        ("a\n1\n2\n\n\n", {"keep_empty_rows": False}, [[1], [2]]),
        ("a,b\n1,2\n\n \n", {}, [[1, 2]]),
        (",25%\n9,1\n3,2\n", {}, [[1], [2]]),
        ("1st,2nd\n1,2\n", {}, [[1, 2]]),
        ("x,y,x,y\n1,2,3,4\n", {}, [[1, 2, 3, 4]]),
        ("id,2019,2020\n7,1,2\n", {}, [[7, 1, 2]]),
        ("a\n1 0.5\n2 0.25\n", {"columns": 1}, [[0.5], [0.25]]),
        ("0\n5.5\n6.5\n", {"header": True}, [[5.5], [6.5]]),
        ("a,n\n1,x\n# 2,y\n3,z\n", {"columns": "a"}, [[1], [3]]),
        ("a,b\n1,2\n# 3,4\n5,6\n", {"columns": "b"}, [[2], [6]]),
        (CLEAN, {"columns": "b"}, [[-2], [0.25], [8]]),
    ],
)
def test_layouts_and_options(text, options, expected, tmp_path):
    matrix = load_quietly(saved(tmp_path, text), **options)
    assert matrix.dtype == np.float64
    assert_holds(matrix, expected)


@pytest.mark.parametrize("index", [None, ["x", "y", "z"], [30, 10, 20], [0, 1, 0]])
@pytest.mark.parametrize("names", [None, ["a", "b", "c"], [2019, 2020, 2021]])
def test_the_index_of_a_dataframe_gives_the_row_labels(index, names, tmp_path):
    frame = pd.DataFrame(VALUES, index, names)
    frame.to_csv(tmp_path / "a.csv")
    matrix = load_quietly(tmp_path / "a.csv")
    assert_holds(matrix, VALUES)
    assert matrix.row_labels.tolist() == list(frame.index)
    assert matrix.column_labels.tolist() == list(map(str, frame))


@pytest.mark.parametrize("row", range(3))
@pytest.mark.parametrize("header", [True, False])
def test_a_row_of_nan_that_pandas_wrote_is_never_lost(row, header, tmp_path):
    values = np.array(VALUES)
    values[row] = NAN
    pd.DataFrame(values, columns=list("abc")).to_csv(tmp_path / "a.csv", header=header, index=False)
    with pytest.raises(ValueError, match=f"line {row + header + 1} .*keep_empty_rows="):
        cm.load(tmp_path / "a.csv")
    with pytest.warns(RuntimeWarning, match="3 empty cells"):
        assert_holds(cm.load(tmp_path / "a.csv", keep_empty_rows=True), values)
    matrix = load_quietly(tmp_path / "a.csv", keep_empty_rows=False)
    assert_holds(matrix, np.delete(values, row, axis=0))


def test_what_has_the_very_bytes_of_a_plain_array_is_data(tmp_path):
    frame, path = pd.DataFrame(VALUES, columns=[0.25, 0.5, 0.75]), tmp_path / "a.csv"
    for saving, array, options in [
        ({"index": False}, np.vstack([frame.columns, VALUES]), {"header": True}),
        ({"header": False}, np.column_stack([frame.index, VALUES]), {"columns": slice(1, None)}),
    ]:
        np.savetxt(path, array, "%g", ",")
        assert path.read_text() == frame.to_csv(float_format="%g", **saving)
        assert_holds(load_quietly(path), array)
        assert_holds(load_quietly(path, **options), VALUES)
    frame.to_csv(path)
    assert_holds(load_quietly(path), VALUES)


def test_rs_header_has_no_cell_for_the_row_names(tmp_path):
    matrix = load_quietly(saved(tmp_path, '"a" "b"\n"1" 0.5 2\n"2" 3 4\n'))
    assert_holds(matrix, [[0.5, 2], [3, 4]])
    assert matrix.row_labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "options", "warning", "expected"),
    [
        ("a,b\n1,\nNA,4\n", {}, "2 empty cells, read as NaN", [[1, NAN], [NAN, 4]]),
        ("1\t\t3\n4\t5\t6\n", {}, "1 empty cell", [[1, NAN, 3], [4, 5, 6]]),
        (",2\n3,4\n", {"header": False}, "1 empty cell", [[NAN, 2], [3, 4]]),
        ('a\n1\n""\n', {}, "1 empty cell", [[1], [NAN]]),
        ("a,b\n,\n1,2\n", {"keep_empty_rows": True}, "2 empty cells", [[NAN, NAN], [1, 2]]),
        ("a\n1\n\n2\n", {"keep_empty_rows": True}, "1 empty cell", [[1], [NAN], [2]]),
        ("n,a,b\nx,,\ny,1,2\n", {"columns": [1, 2]}, "2 empty", [[NAN, NAN], [1, 2]]),
        ("1,2,\n3,4,\n", {}, "no values in the columns 2", [[1, 2], [3, 4]]),
    ],
)
def test_what_is_read_with_a_warning(text, options, warning, expected, tmp_path):
    with pytest.warns(RuntimeWarning, match=warning):
        matrix = cm.load(saved(tmp_path, text), **options)
    assert_holds(matrix, expected)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("name,a\nann,1\nbob,2\n", {}, "line 2, column 'name': 'ann' is not a number.*columns="),
        (CLEAN + "\n1,x,3\n", {}, "line 6, column 'b': 'x'"),
        ("a,b\n1,x\n2,3\n4,5\n", {}, "line 2, column 'b'"),
        ("a\noops\n1\n", {}, "line 2, column 'a'"),
        ('"a\nb",c\n1,2\n3,4\n5,0x10\n', {}, "line 5, column 'c'"),
        ("1,x\n2,3\n4,5\n", {}, "line 1 .*'x'.*header=True"),
        (CLEAN + "1,2", {}, "line 5 has 2 cells where other rows have 3"),
        (CLEAN + '"1",2,3,4\n', {}, "line 5 has 4 cells"),
        ("1,2\n" + BARE, {}, "line 1 has 2 cells"),
        ("a,b,c,d,e\n" + BARE, {}, "line 1 has 5 cells"),
        (CLEAN, {"header": False}, "line 1, column 0: 'a'"),
        ("0,1,2\n" + BARE, {}, "header=True or header=False"),
        ("x\n1,5\n2,5\n", {}, "decimal=',' or delimiter=','"),
        ("0\n5.5\n6.5\n", {}, "line 1 .*header="),
        ("0\n5\n6\n", {}, "line 1 .*header="),
        ("0,1\n2,3\n", {}, "line 1 .*header="),
        ("1990,2000\n2,3\n", {}, "line 1 .*header="),
        ("400,410\n0.2,0.3\n0.4,0.5\n", {}, "line 1 .*header="),
        (",2\n3,4\n", {}, "line 1 .*header="),
        ("#DIV/0!\n1\n2\n", {}, "line 1 .*'#DIV/0!'"),
        ("#DIV/0!\n1\n2\n", {"header": False}, "line 1, column 0: '#DIV/0!' is not a number"),
        ("#REF!,,\n" + BARE, {}, "line 1 .*'#REF!'"),
        ("# c\nTitle\n#REF!,1\n1,2\n3,4\n", {}, "line 3 .*'#REF!'"),
        ("12 kg\n1\n2\n", {}, "line 1 .*'12 kg'"),
        ("?,-\n1,2\n", {}, r"line 1 .*'\?'"),
        (",a\nann,oops\nbob,1\n", {}, "line 2, column 'a': 'oops'"),
        ("ann,,\nbob,1,2\n", {"columns": [1, 2]}, "line 1 .*header=.*skip_rows=1"),
        ("ann,1,2\nbob,NA,NA\n3,4,5\n4,5,6\n", {"columns": [1, 2]}, "line 1 .*header="),
        ("# a,b,c\n" + BARE, {"header": True}, "line 2 .*skip_rows=1"),
        ("a,b\n1,2\n,\n3,4\n", {}, "line 3 .*keep_empty_rows=True.*keep_empty_rows=False"),
        ("a\tb\n\t\n3\t4\n", {}, "line 2 .*keep_empty_rows="),
        ("a\n1\n\n2\n", {}, "line 3 .*keep_empty_rows="),
        ("Results, final\n" + BARE, {}, "column 0 .*index or data.*columns="),
        ("a,b\n1,2\n\n,", {}, "line 4 .*keep_empty_rows="),
        ("a\n1\n2\n\n", {}, "line 4 .*keep_empty_rows="),
        (",\n1,2\n", {}, "line 1 .*keep_empty_rows="),
        ("n.a.,n.a.\n1,2\n", {}, "line 1 .*header="),
        ("N.A.\n1\n2\n", {}, "line 1 .*header="),
        ("n.a.,\n1,2\n", {}, "line 1 .*header="),
        ("unknown,unknown\n1,2\n", {}, "line 1 .*header="),
        (",0.25,0.5\n7,1,2\n3,4,5\n", {}, "line 1 .*header="),
        ('"x"\n"1" 0.5\n"2" 0.25\n', {}, "line 2 .*columns=1"),
        (",Unnamed: 0,a\n0,0,5\n1,1,6\n", {}, r"column 1 .*columns=slice\(2, None\)"),
        ("1,5\n2,05\n", {}, "decimal=',' or delimiter=','"),
        (CLEAN + "####,1,2\n", {}, "line 5, column 'a': '####'"),
        ('a,n\n1,x\n2,"y\n3,z\n', {"columns": "a"}, "line 3 .*quote left open"),
        ("1\n2,,\n", {"header": True}, "line 1 has 1 cell"),
        ("a\tb\n1,234\t2\n", {}, "line 2 .*'1,234'.*decimal=',' or thousands=','"),
        ("a;b\n1.234;2\n", {}, "'1.234'.*decimal='.' or thousands='.'"),
        ("a;b\n1,5;2.5\n", {}, "column 'b': '2.5'.*decimal=','"),
        ('a,b\n1.5,"4,000"\n', {}, r"'4,000' .* pass decimal='\.', thousands=','"),
        ("a;b\n1,5;4 000\n", {}, "'4 000' .* pass decimal=',', thousands=' '"),
        ("a;b\n1.5;2\n", {"thousands": "."}, "'1.5' is not a number"),
        (",a\n0.5,1\n", {}, r"columns=slice\(1, None\)"),
        ("1,2,\n" * 9000 + "1,2,3\n", {}, "line 9001, column 2.*columns="),
        (CLEAN, {"columns": ["z"]}, "no column 'z'; it has 'a', 'b', 'c'"),
        (CLEAN, {"columns": [3]}, "no column 3"),
        ("\n \n", {}, "is empty"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8 text. Pass encoding="),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, r"must end in \.gz"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_or_ambiguous_csv_names_the_place_and_the_remedy(text, options, cause, tmp_path):
    with pytest.raises(cm.CumulonError, match=cause) as raised:
        cm.load(saved(tmp_path, text), **options)
    assert "a.csv" in str(raised.value)


def test_a_cut_gzip_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.csv\.gz is damaged"):
        cm.load(saved(tmp_path, gzip.compress(CLEAN.encode())[:-6], "a.csv.gz"))


def test_a_csv_that_changes_before_the_run(tmp_path):
    matrix = cm.load(saved(tmp_path, CLEAN))
    saved(tmp_path, CLEAN.replace("300", "301"))
    with pytest.raises(cm.CumulonError, match="has changed"):
        matrix.compute()


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (delimited, csv_source):
        monkeypatch.setattr(module, "BLOCK_CHARS", 500)
        monkeypatch.setattr(module, "MARKS_PER_FILE", 20)


def test_empty_rows_in_a_later_block_or_file(small_blocks, tmp_path):
    saved(tmp_path, CLEAN)
    saved(tmp_path, CLEAN + BARE * 99 + ",,\n" * 400, "b.csv")
    with pytest.raises(ValueError, match=r"line 302 .*b\.csv.*keep_empty_rows="):
        cm.load(tmp_path)
    assert_holds(load_quietly(tmp_path, keep_empty_rows=False), VALUES * 101, tile=200)


@pytest.mark.parametrize("encoding", [slow("utf-8"), "utf-16", slow("cp1252")])
@pytest.mark.parametrize("name", ["a.csv", slow("a.csv.gz")])
def test_any_tile_of_a_file_of_many_blocks_in_any_order(name, encoding, small_blocks, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 6))
    frame = pd.DataFrame(values, [f"é\n{row}" for row in range(300)], list("äbcdef"))
    frame.to_csv(tmp_path / name, encoding=encoding, lineterminator="\r\n")
    matrix = load_quietly(tmp_path / name, encoding=encoding)
    assert (matrix.column_labels[0], matrix.row_labels[-1]) == ("ä", "é\n299")
    regions = [
        (slice(*sorted(rng.integers(301, size=2))), slice(*sorted(rng.integers(7, size=2))))
        for _ in range(40)
    ]
    for some in (regions, *([region] for region in regions[:2])):
        for region, tile in streamed(matrix, some, 4000):
            assert np.array_equal(tile, values[region])


@pytest.mark.parametrize("tile", [2, 25])
def test_a_pass_over_the_tiles_unzips_and_parses_once(tile, small_blocks, monkeypatch, tmp_path):
    values = np.random.default_rng(0).normal(size=(60, 30))
    np.savetxt(tmp_path / "a.csv.gz", values, delimiter=",")
    matrix = load_quietly(tmp_path / "a.csv.gz")
    calls = []
    for module, name in ((csv_source, "open_text"), (csv_source, "Cells")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, n=name, f=real, **k: calls.append(n) or f(*a, **k)
        )
    assert_holds(matrix, values, tile)
    assert (calls.count("open_text"), calls.count("Cells")) == (1, 60)
    assert len(pickle.dumps(source_of(matrix))) < 4000


def test_a_header_of_numbers_that_is_repeated_far_down_is_no_row(tmp_path):
    part = pd.DataFrame(np.full((9000, 2), 0.5)).to_csv()
    with pytest.raises(ValueError, match=r"line 9002.*header is repeated"):
        cm.load(saved(tmp_path, part + part, "joined.csv"))


def test_one_column_keeps_its_name_if_each_row_ends_with_a_delimiter(tmp_path):
    matrix = load_quietly(saved(tmp_path, "y,\n1.5,\n2,\n"))
    assert_holds(matrix, [[1.5], [2]])
    assert matrix.column_labels.tolist() == ["y"]


def test_a_last_row_of_totals_gets_a_warning(tmp_path):
    with pytest.warns(RuntimeWarning, match="ends with the row 'Total'"):
        matrix = cm.load(saved(tmp_path, ",a\nann,1\nbob,2\nTotal,3\n"))
    assert_holds(matrix, [[1], [2], [3]])
