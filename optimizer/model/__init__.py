"""A program's time on one cluster, with and without a loss of spot nodes."""
