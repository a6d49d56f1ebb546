"""Matrices with far fewer entries than rows."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse as sp
import xxhash

import cumulon as cm
from cumulon.tiles.sparse import compact
from cumulon.tiles.store.tile_file import read_tile, write_tile
from tests.support.helpers import assert_close
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster

ROWS = 100_000_000


@contextmanager
def at_most_mib(mib):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mib * 2**20
    finally:
        tracemalloc.stop()


def one_entry(rows=ROWS, columns=3):
    return sp.coo_array(([2.0], ([rows - 1], [columns - 1])), shape=(rows, columns))


def scattered(shape, entries, seed):
    rng = np.random.default_rng(seed)
    # Few distinct ids, so that products and sums have entries that meet.
    places = [rng.choice(np.linspace(0, n - 1, 25).astype(int), entries) for n in shape]
    return sp.coo_array((rng.normal(size=entries), places), shape=shape).tocsr()


@pytest.mark.filterwarnings("ignore:.*gaps")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("S.mtx", "%%MatrixMarket matrix coordinate real general\n{rows} 1 1\n{rows} 1 2\n"),
        slow("S.mtx", "%%MatrixMarket matrix coordinate real general\n{rows} {rows} 1\n9 1 2\n"),
        ("S.edges", "{last} 5 2\n"),
        ("S.triplets", "{last} 5 2\n"),
        ("S.npz", None),
    ],
    ids=["column", "square", "edges", "triplets", "npz"],
)
def test_a_file_with_one_entry_loads_and_saves_in_little_memory(name, text, tmp_path):
    def tripled(rows):
        path, out = tmp_path / f"{rows}{name}", tmp_path / str(rows)
        if text:
            path.write_text(text.format(rows=rows, last=rows - 1))
        else:
            sp.save_npz(path, one_entry(rows))
        S = cm.load(path, path.suffix[1:])
        cm.run(cm.Program(Y=3 * S), out=out)
        return S, sp.load_npz(out / "Y.npz")

    # The first such run of a process imports Arrow and pandas, which take about 30 MiB.
    tripled(9)
    # The cuts of a long column's candidate tilings take 29 MiB.
    with at_most_mib(45):
        S, saved = tripled(ROWS)
    assert (saved.shape, saved.data.tolist()) == (S.shape, [6])
    assert S.shape[0] == ROWS


def test_simple_programs_on_one_entry_take_little_memory():
    with at_most_mib(20):
        S = cm.asarray(one_entry())
        gram, sums = cm.compute(S.T @ S, S.sum(axis=0))
    assert_close(gram.toarray(), np.diag([0, 0, 4.0]))
    assert_close(sums, [0, 0, 2.0])


@pytest.mark.parametrize("format", ["csr", slow("csc")])
def test_the_empty_lines_of_a_compressed_file_are_not_kept(format, tmp_path):
    matrix = scattered((2**24, 2**24), 40, 0).asformat(format)
    sp.save_npz(tmp_path / "S.npz", matrix, compressed=False)
    with at_most_mib(50):
        loaded = cm.load(tmp_path / "S.npz").node.op.source.array
    assert (loaded.tocsr() != matrix).nnz == 0


@pytest.mark.parametrize(("at", "start"), [(0, 1), (7, -1), (7, 2), (-1, 0)])
def test_damaged_row_starts_are_refused(at, start, tmp_path):
    matrix = one_entry(2**20 + 1).tocsr()
    matrix.indptr[at] = start
    sp.save_npz(tmp_path / "S.npz", matrix, compressed=False)
    with pytest.raises(ValueError, match=r"S\.npz"):
        cm.load(tmp_path / "S.npz")


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("index", [3, -1])
def test_an_array_with_an_entry_outside_it_is_refused(kind, index):
    with pytest.raises(cm.CumulonError, match="indices must be"):
        cm.asarray(kind(([1.0], [index], [0, 1, 1, 1]), shape=(3, 3)))


def test_the_hash_of_an_input_is_that_of_its_csr_form():
    matrix = scattered((2**20 + 5, 9), 30, 0)
    content = b"".join(part.tobytes() for part in (matrix.data, matrix.indices, matrix.indptr))
    assert cm.asarray(matrix).node.op.source.identity() == xxhash.xxh3_128_hexdigest(content)


PROGRAMS = {
    "product": lambda A, B, v: A @ B.T,
    "gram": lambda A, B, v: A.T @ A,
    "sum of two": lambda A, B, v: (A - 2 * B).T,
    "mask": lambda A, B, v: A * B * v,
    "vector": lambda A, B, v: A @ v,
    "rows": lambda A, B, v: abs(A).sum(axis=1),
    "slice": lambda A, B, v: A[700:8000, 11:],
    "indices": lambda A, B, v: A[[0, 8999, 0, 5]],
    "one column": lambda A, B, v: A[:, [0]] * B,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_hypersparse_tiles_agree_with_scipy(program):
    A, B, v = scattered((9000, 7000), 200, 1), scattered((9000, 7000), 200, 2), np.arange(7000.0)
    result = program(cm.asarray(A), cm.asarray(B), v).compute(SimulatedCluster(1, 1), tile=4000)
    assert abs(result - (expected := program(A, B, v))).max() <= 1e-12 * abs(expected).max()


def test_a_hypersparse_tile_is_small_on_disk_too(tmp_path):
    write_tile(tile := compact(scattered((10**6, 10**6), 50, 0)), tmp_path / "tile")
    assert (tmp_path / "tile").stat().st_size < 10_000
    assert (read_tile(tmp_path / "tile") != tile).nnz == 0
