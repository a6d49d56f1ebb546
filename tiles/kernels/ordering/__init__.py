"""Kernels that put lines of numbers in order. A line is a row of their arrays."""
