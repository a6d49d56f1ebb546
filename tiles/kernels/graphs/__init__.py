"""Kernels that follow the edges of a sparse tile."""
