"""Tests with real worker processes, servers or commands."""
