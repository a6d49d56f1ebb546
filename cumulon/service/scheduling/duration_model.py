"""Learns from finished jobs how far each part of the optimizer's estimate is off."""

from collections import deque

import numpy as np
from scipy.optimize import nnls

from cumulon.service.scheduling.estimates import Estimate

MAX_RUNS = 300
PULL = 0.1
"""Towards one factor for all parts. Missing that by 100% weighs as a run that is 10% off."""
OUTLIER_ERROR = 0.1
FEWEST_RUNS, FIRST_MARGIN, LEAST_MARGIN, MOST_MARGIN = 5, 2.0, 1.05, 3.0
KEPT_SHARE = 0.95
"""Of jobs, that should end within their margin."""


class DurationModel:
    def __init__(self) -> None:
        self.margin = FIRST_MARGIN
        self._runs: deque[tuple[Estimate, float]] = deque(maxlen=MAX_RUNS)
        self._factors: dict[str, float] = {}
        self._usual_factor = 1.0

    def seconds(self, estimate: Estimate) -> float:
        return sum(self._factors.get(name, self._usual_factor) * s for name, s in estimate.items())

    def learn(self, *runs: tuple[Estimate, float]) -> None:
        """Each is an estimate, and the seconds that the job took."""
        self._runs += runs
        if not self._runs:
            return
        names = sorted({name for estimate, _ in self._runs for name in estimate})
        shares = np.array(
            [[e.get(name, 0) / seconds for name in names] for e, seconds in self._runs]
        )
        usual = 1 / float(np.median(shares.sum(axis=1)))
        weights, pull = np.ones(len(shares)), PULL * np.eye(len(names))
        # Least squares of relative errors, weighted anew so that a disturbed run counts for little.
        for _ in range(4):
            rows = np.concat([usual * shares * weights[:, None], pull])
            factors = usual * nnls(rows, np.concat([weights, pull.diagonal()]))[0]
            ratios = 1 / np.maximum(shares @ factors, 1e-9)
            weights = 1 / np.sqrt(1 + (np.log(ratios) / OUTLIER_ERROR) ** 2)
        self._factors, self._usual_factor = dict(zip(names, factors.tolist(), strict=True)), usual
        if len(ratios) >= FEWEST_RUNS:
            # A fit to few runs flatters itself.
            margin = np.quantile(ratios, KEPT_SHARE) * FIRST_MARGIN ** (2 / len(ratios))
            self.margin = float(np.clip(margin, LEAST_MARGIN, MOST_MARGIN))
