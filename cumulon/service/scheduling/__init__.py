"""Decides which job runs when, and on how many nodes. No I/O and no clock."""
