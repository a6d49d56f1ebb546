"""Helpers for the tests of file formats."""

import pickle
import warnings

import numpy as np

import cumulon as cm
from cumulon.tiles.grid import Tiling
from cumulon.tiles.sources import as_matrix


def dense(array):
    return array.toarray() if hasattr(array, "toarray") else np.asarray(array)


def source_of(matrix):
    return matrix.node.op.source


def read_tiles(matrix, tile=3):
    """The values as a node reads them: tile by tile, each from a fresh copy of the source."""
    source = source_of(matrix)
    shape = as_matrix(source.shape)
    grid = Tiling.fixed(shape, tile).grid(shape)
    result = np.empty(shape, source.dtype)
    for row, column in np.ndindex(grid.counts):
        region = grid.region(row, column)
        copy = source if source.on_driver else pickle.loads(pickle.dumps(source))
        block = dense(copy.read(region))
        assert (block.shape, block.dtype) == (result[region].shape, source.dtype)
        assert source.on_driver or block.flags.c_contiguous
        result[region] = block
    return result.reshape(source.shape)


def load_quietly(path, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return cm.load(path, *arguments, **options)


def assert_holds(matrix, expected, tile=3):
    expected = dense(expected)
    assert matrix.shape == expected.shape
    np.testing.assert_array_equal(read_tiles(matrix, tile), expected)


def saved(folder, text, name="a.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path
