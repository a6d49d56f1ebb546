"""Operators that move elements by position: picks, scatters, scans and reshapes."""
