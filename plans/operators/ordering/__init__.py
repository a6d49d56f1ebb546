"""Operators that put each column in order. Rows are ordered through a transpose."""
