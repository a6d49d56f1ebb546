"""Runs a layout on a cluster. The coordinator decides; sessions and node agents do."""
