"""Benchmarks and published figures: python -m experiments.NAME [--quick] [--json]"""
