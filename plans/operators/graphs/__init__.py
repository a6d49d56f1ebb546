"""Operators that follow the edges of a graph."""
