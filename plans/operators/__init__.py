"""Operators with operands. Each one's checks, cost, lineage and kernel are in one class."""
