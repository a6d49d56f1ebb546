"""Chooses machine types and on-demand clusters, before any market is simulated."""
