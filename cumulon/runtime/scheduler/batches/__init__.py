"""Batches: runs of short jobs, loops included, that the nodes get through without the driver."""
