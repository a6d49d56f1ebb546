"""The speed and hourly cost of a run with spot nodes, with the reserve, or with neither."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from cumulon.tiles.grid import Floats


class Mode(IntEnum):
    """Who works beside the primary nodes. The reserve is extra on-demand nodes."""

    ALONE = 0
    SPOT = 1
    RESERVE = 2


@dataclass(frozen=True)
class ModeCosts:
    """Work is in hours at speed 1."""

    work_hours: float
    speeds: tuple[float, float, float]
    rates: tuple[float, float, float]
    """Dollars an hour for all nodes. Both are by mode."""
    changeover_hours: float
    """New nodes are paid for so long before they work: to boot, and to reload the inputs."""
    loss_hours: float = 0
    """The work that is usually undone when all but the primary nodes go."""
    overtime_hours: float = 0
    most_slowdown: float = 1
    lag_hours: float = 0
    """How far the reserve can fall behind its mean speed, in jobs that it helps little."""

    def at_worst(self, work_hours: Floats) -> Floats:
        return (work_hours + self.overtime_hours) * self.most_slowdown

    def hours_alone(self, work_hours: Floats) -> Floats:
        speed = self.speeds[Mode.ALONE]
        return self.at_worst(work_hours) / speed if speed else work_hours + math.inf

    def hours_needed(self, work_hours: Floats, wait_hours: Floats | float) -> Floats:
        """To finish for certain, if the reserve can work after `wait_hours`."""
        alone, _, reserve = self.speeds
        helped = wait_hours + (self.at_worst(work_hours) - alone * wait_hours) / reserve
        return np.minimum(self.hours_alone(work_hours), helped + self.lag_hours)
