"""Operators with operands. Each one's shape, density, cost, lineage and kernel are in one class."""
