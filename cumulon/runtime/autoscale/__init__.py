"""Adds and removes nodes during a run."""
