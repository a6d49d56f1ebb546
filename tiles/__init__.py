"""Tile grids, kernels, file formats and one node's store."""
