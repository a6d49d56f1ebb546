"""Graph algorithms, as matrix programs over semirings."""
