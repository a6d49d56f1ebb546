"""A team's day of jobs, and the cloud that it runs on. Nothing here depends on a scheduler."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

JOBS = 500
HOURLY_WEIGHTS = [1] * 7 + [3] + [6] * 10 + [3] * 2 + [1] * 4
SIZES = {(60, 300): 0.70, (600, 3600): 0.25, (3600, 21_600): 0.05}
"""Node-seconds, log-uniform in each range, and its share of the jobs."""
PRIORITIES = {"low": 0.3, "normal": 0.6, "high": 0.1}
SERIAL_SHARE, OVERHEAD_SECONDS = 0.03, 5.0
OPTIMISM, NOISE = 1.3, 0.08
"""A job takes so many times the optimizer's estimate, with a log-normal scatter."""
MOST_PEAK_RATIO = 4

BOOT_SECONDS = 150, 210
ON_DEMAND_PRICE, SPOT_PRICE = 0.357, 0.125
MINIMUM_BILLED_SECONDS = 60
INTERRUPTIONS_PER_HOUR = 0.05
"""For each spot node."""


class DayJob(NamedTuple):
    submitted: float
    priority: str
    node_seconds: float
    luck: float

    def seconds(self, nodes: int) -> float:
        return self.luck * (OVERHEAD_SECONDS + OPTIMISM * self.estimate(nodes))

    def estimate(self, nodes: int) -> float:
        return self.node_seconds / OPTIMISM * (SERIAL_SHARE + (1 - SERIAL_SHARE) / nodes)


def hourly_nodes(jobs: list[DayJob]) -> np.ndarray:
    """The nodes that each hour's jobs would keep busy for that hour."""
    hours = [int(job.submitted // 3600) for job in jobs]
    return np.bincount(hours, [job.seconds(1) for job in jobs], 24) / 3600


def days() -> Iterator[list[DayJob]]:
    """From seeds 0, 1, 2..., without those whose busiest hour is too far above their mean."""
    for seed in count():
        rng, weights = np.random.default_rng(seed), np.array(HOURLY_WEIGHTS)
        hours = np.sort(rng.choice(24, JOBS, p=weights / weights.sum()) + rng.random(JOBS))
        ranges = np.log(list(SIZES))[rng.choice(len(SIZES), JOBS, p=list(SIZES.values()))]
        columns = (
            3600 * hours,
            rng.choice(list(PRIORITIES), JOBS, p=list(PRIORITIES.values())),
            np.exp(rng.uniform(*ranges.T)),
            rng.lognormal(0, NOISE, JOBS),
        )
        jobs = [DayJob(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]
        if (demand := hourly_nodes(jobs)).max() <= MOST_PEAK_RATIO * demand.mean():
            yield jobs
