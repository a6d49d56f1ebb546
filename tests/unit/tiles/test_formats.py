import gzip
import pickle

import numpy as np
import pytest

import cumulon as cm
from tests.support.helpers import assert_close
from tests.unit.tiles.loading import dense

A = np.arange(35.0).reshape(5, 7)
GENERAL = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = GENERAL + "3 2 3\n1 1 1.5\n2 2 -2\n3 1 3e2\n"
CLEAN_VALUES = [[1.5, 0], [0, -2], [300, 0]]


@pytest.mark.parametrize(
    "array", [A, np.asfortranarray(A), A.astype(">f8"), A.astype(np.int16), A[0], A[0, 1], A[:0]]
)
def test_npy_in_any_order_or_byte_order(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    expected = np.asarray(array).astype(array.dtype.newbyteorder("="))
    assert_close(cm.load(tmp_path / "a.npy").compute(tile=3), expected)


def test_an_npy_of_objects_is_refused_and_never_unpickled(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(cm.CumulonError, match=r"a\.npy holds object values"):
        cm.load(tmp_path / "a.npy")


@pytest.mark.parametrize("kept_bytes", [0, 3, 9, 40, 200])
def test_a_cut_npy_is_refused_when_loaded(kept_bytes, tmp_path):
    np.save(tmp_path / "a.npy", A)
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"a\.npy is (damaged|empty)"):
        cm.load(tmp_path / "a.npy")


def test_an_npy_that_changes_shape_or_vanishes_before_the_run(tmp_path):
    np.save(tmp_path / "a.npy", A)
    lazy = cm.load(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", A.T)
    with pytest.raises(cm.CumulonError, match="has changed"):
        lazy.compute()
    (tmp_path / "a.npy").unlink()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        lazy.compute()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN, CLEAN_VALUES),
        (CLEAN.replace("\n", "\r\n"), CLEAN_VALUES),
        (CLEAN.replace(" 1", "\t1").replace("\n", " \n\n"), CLEAN_VALUES),
        (CLEAN.replace("real general", "REAL General\n% é").rstrip(), CLEAN_VALUES),
        ("\ufeff" + CLEAN, CLEAN_VALUES),
        (CLEAN.replace("1.5", "+1.5"), CLEAN_VALUES),
        (CLEAN.rstrip() + " ", CLEAN_VALUES),
        (CLEAN + "% the end", CLEAN_VALUES),
        (GENERAL + "1 2 0", [[0.0, 0]]),
        (GENERAL.replace("general", "hermitian") + "2 2 1\n2 1 5\n", [[0.0, 5], [5, 0]]),
        ("%%MatrixMarket matrix array real skew-symmetric\n2 2\n5\n", [[0.0, -5], [5, 0]]),
        ("%%MatrixMarket matrix array real general\n0 3\n", np.zeros((0, 3))),
        ("%%MatrixMarket matrix array real general\n2 2\n1\n2\n3\n4\n", [[1.0, 3], [2, 4]]),
        ("%%MatrixMarket matrix array integer symmetric\n2 2\n1\n2\n3\n", [[1, 2], [2, 3]]),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n", [[0.0, 1], [1, 0]]),
        (
            "%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n2 1 5\n",
            [[0.0, -5], [5, 0]],
        ),
    ],
)
def test_matrix_market_as_users_save_it(text, expected, tmp_path):
    (tmp_path / "a.MTX").write_bytes(text.encode())
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(text.encode()))
    for name in ("a.MTX", "a.mtx.gz"):
        assert_close(dense(cm.load(tmp_path / name).compute(tile=2)), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GENERAL + "3 3 4\n1 1 1\n2 2 2\n", "damaged"),
        (GENERAL + "3 3 1\n1 1 1\n2 2 2\n", "damaged"),
        (GENERAL + "3 3 1\n4 1 1\n", "damaged"),
        (GENERAL + "3 3 1\n1 1 x\n", "damaged"),
        (GENERAL + "3 3 1\n1 1 1,5\n", "line 3.*1,5"),
        (GENERAL + "3 3 1\n1 1 1.5D+03\n", "line 3.*1.5D"),
        (GENERAL + "3 3 1\n1 1 1.5 7\n", "line 3"),
        (GENERAL.replace("real", "integer") + "3 3 1\n1 1 1.5\n", "line 3.*1.5"),
        ("%%MatrixMarket matrix array real general\n2 2\n1\n2\n3\n", "damaged"),
        ("%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n", "damaged"),
        (GENERAL.replace("general", "symmetric") + "2 2 2\n1 2 5\n2 1 5\n", "both triangles"),
        (GENERAL.replace("general", "symmetric") + "2 3 1\n1 1 5\n", "not square"),
        ("1 2 3\n", "damaged"),
        (GENERAL.replace("real", "complex") + "1 1 1\n1 1 1 1\n", "complex"),
        (GENERAL + "9 9 99999999999\n", "should have 99,999,999,999 entries"),
        (GENERAL + "99999999999 9 0\n", "limit"),
        (GENERAL.replace("coordinate", "array") + "99999 99999\n", "limit"),
    ],
)
def test_a_damaged_matrix_market_file_gives_no_partial_matrix(text, cause, tmp_path):
    (tmp_path / "a.mtx").write_text(text)
    with pytest.raises(cm.CumulonError, match=rf"a\.mtx.*{cause}"):
        cm.load(tmp_path / "a.mtx")


def test_the_format_comes_from_the_extension_or_the_user(tmp_path):
    (tmp_path / "a.txt").write_text(CLEAN)
    with pytest.raises(cm.CumulonError, match="pass format= with one of 'npy', 'npz', 'mtx'"):
        cm.load(tmp_path / "a.txt")
    assert cm.load(tmp_path / "a.txt", format="mtx").shape == (3, 2)
    with pytest.raises(OSError, match="is a folder"):
        cm.load(tmp_path)
