"""Machines, markets and billing; the time and recovery models; the search."""
