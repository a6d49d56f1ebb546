"""One node's tiles, in memory and on disk."""
