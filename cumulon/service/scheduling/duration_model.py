"""Learns from finished jobs how far each part of the optimizer's estimate is off."""

from collections import deque

import numpy as np
from scipy.optimize import nnls

from cumulon.service.scheduling.estimates import Estimate

MAX_RUNS = 300
RIDGE = 0.1
"""Pulls each part's factor towards a common one: being 100% off it weighs as a run 10% off."""
OUTLIER_ERROR = 0.1
MIN_RUNS, FIRST_MARGIN, MIN_MARGIN, MAX_MARGIN = 5, 2.0, 1.05, 3.0
MARGIN_QUANTILE = 0.95
"""The share of jobs that should end within their margin."""


class DurationModel:
    def __init__(self) -> None:
        self.margin = FIRST_MARGIN
        self._runs: deque[tuple[Estimate, float]] = deque(maxlen=MAX_RUNS)
        self._factors: dict[str, float] = {}
        self._common_factor = 1.0

    def seconds(self, estimate: Estimate) -> float:
        return sum(self._factors.get(name, self._common_factor) * s for name, s in estimate.items())

    def learn(self, *runs: tuple[Estimate, float]) -> None:
        """Each run is a job's estimate and the seconds that the job took."""
        self._runs += runs
        if not self._runs:
            return
        names = sorted({name for estimate, _ in self._runs for name in estimate})
        shares = np.array(
            [[e.get(name, 0) / seconds for name in names] for e, seconds in self._runs]
        )
        common = 1 / float(np.median(shares.sum(axis=1)))
        weights, ridge = np.ones(len(shares)), RIDGE * np.eye(len(names))
        # Iteratively reweighted least squares of relative errors, so that outliers count little.
        for _ in range(4):
            rows = np.concat([common * shares * weights[:, None], ridge])
            factors = common * nnls(rows, np.concat([weights, ridge.diagonal()]))[0]
            ratios = 1 / np.maximum(shares @ factors, 1e-9)
            weights = 1 / np.sqrt(1 + (np.log(ratios) / OUTLIER_ERROR) ** 2)
        self._factors, self._common_factor = dict(zip(names, factors.tolist(), strict=True)), common
        if len(ratios) >= MIN_RUNS:
            # A fit to few runs underestimates its own error.
            margin = np.quantile(ratios, MARGIN_QUANTILE) * FIRST_MARGIN ** (2 / len(ratios))
            self.margin = float(np.clip(margin, MIN_MARGIN, MAX_MARGIN))
