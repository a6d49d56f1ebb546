"""Leaves some of a test's parameters to `make test-slow`. At least one stays in `make test`."""

import pytest


def slow(*values, id=None):
    """One case for `parametrize`."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """All values of one parameter, of which only `quick` are not slow."""
    values = list(values)
    assert quick and all(value in values for value in quick)
    return [value if value in quick else slow(value) for value in values]


def seeds(count, *, quick):
    """So many seeds, of which the first `quick` are not slow."""
    return slow_except(range(count), *range(quick))
