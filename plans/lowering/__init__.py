"""Compiles an expression graph to jobs."""
