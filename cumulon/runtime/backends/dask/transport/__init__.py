"""Calls and tiles between the driver and the workers."""
