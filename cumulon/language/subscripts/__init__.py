"""Reads and writes a matrix by a key that holds arrays, lazy or not."""
