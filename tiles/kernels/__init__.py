"""Arithmetic on single tiles. The same tiles give the same bits on one CPU type."""
