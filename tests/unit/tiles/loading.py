"""Helpers for the tests of file formats."""

import pickle
import warnings
from contextlib import closing

import numpy as np

import cumulon as cm
from cumulon.tiles.formats.streaming import TileStream
from cumulon.tiles.grid import Tiling, region_shape
from cumulon.tiles.sources import as_matrix


def dense(array):
    return array.toarray() if hasattr(array, "toarray") else np.asarray(array)


def source_of(matrix):
    return matrix.node.op.source


def tile_regions(matrix, tile):
    shape = as_matrix(matrix.shape)
    grid = Tiling.fixed(shape, tile).grid(shape)
    return [grid.region(*at) for at in np.ndindex(grid.counts)]


def streamed(matrix, regions, memory_bytes=2**26):
    """The tiles as a node reads them, from its own copy of the source."""
    source = source_of(matrix)
    copy = source if source.on_driver else pickle.loads(pickle.dumps(source))
    with closing(TileStream(copy, regions, memory_bytes)) as stream:
        for number, region in enumerate(regions):
            block = dense(stream.take(number))
            assert (block.shape, block.dtype) == (region_shape(region), source.dtype)
            assert source.on_driver or block.flags.c_contiguous
            yield region, block


def read_tiles(matrix, tile=3, memory_bytes=2**26):
    result = np.empty(as_matrix(matrix.shape), source_of(matrix).dtype)
    for region, block in streamed(matrix, tile_regions(matrix, tile), memory_bytes):
        result[region] = block
    return result.reshape(matrix.shape)


def load_quietly(path, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return cm.load(path, *arguments, **options)


def assert_holds(matrix, expected, tile=3, memory_bytes=2**26):
    expected = dense(expected)
    assert matrix.shape == expected.shape
    np.testing.assert_array_equal(read_tiles(matrix, tile, memory_bytes), expected)


def saved(folder, text, name="a.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path
