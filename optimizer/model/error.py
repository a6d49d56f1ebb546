"""The time model's own error, as a random factor on a whole run's time."""

import math
from statistics import NormalDist

import numpy as np

from cumulon.tiles.grid import Floats

MODEL_ERRORS = {"measured": 0.2, "estimated": 0.3}
"""The standard deviation of that factor's logarithm, by where the profile comes from. The first is
the least that puts 90% of the tuning runs of `experiments.accuracy` inside their range. The second
is assumed: one run in ten is then off by a factor of 1.6 or more."""
MAX_MODEL_ERROR = 0.5
P95_DEVIATIONS = 1.645
MAX_ERROR_DEVIATIONS = 2
"""The factor is drawn within so many standard deviations, and a deadline allows for them all."""


def error_factors(error: float, deviations: Floats | float) -> Floats:
    """For standard normal draws. Their mean is 1, so the error widens a range but moves no mean."""
    most, cdf = MAX_ERROR_DEVIATIONS, NormalDist().cdf
    inside = math.exp(error**2 / 2) * (cdf(most - error) - cdf(-most - error))
    mean = inside + cdf(-most) * 2 * math.cosh(most * error)
    factors: Floats = np.exp(error * np.clip(deviations, -most, most)) / mean
    return factors
