"""Prices one plan by playing it on simulated futures of the market."""
