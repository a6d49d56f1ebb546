"""Runs a compiled program on a cluster. Start with `execute.Execution`."""
