"""Commits a run's output files together, to a local folder or a URL."""
