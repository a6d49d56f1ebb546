"""Operators for factorisations and solves that go through a matrix in panels of columns."""
