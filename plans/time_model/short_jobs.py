"""Which jobs are short enough to run in batches, and the overhead that this spares them."""

from collections.abc import Container

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import ClusterSize
from cumulon.tiles.grid import Floats, Mask

BATCH_SECONDS = 2.0
LOOP_JOB_SECONDS = 1.0
"""A longer job gains more from sharing out its tasks as slots fall free."""
OTHER_JOB_SECONDS = 0.02
"""Outside a loop, the driver still has to plan each job, so less is gained. A longer job is worth
keeping for a recovery, which would run a whole batch again."""
NODES_A_SCALE, MAX_SCALE = 16, 16
STEP_RATIO = 0.1
"""A task's overhead in a batch, over that of a task with a command of its own."""
EXCHANGE_RATIO = 0.3
"""The same, if its job has other tasks, with which it trades tiles."""


def scale_of(size: ClusterSize) -> float:
    """The driver's time for a job grows with the nodes, and so does what counts as short."""
    return min(max(size.nodes / NODES_A_SCALE, 1), MAX_SCALE)


def are_short(
    layout: Layout, seconds: Floats, size: ClusterSize, streamed: Container[int], is_priced: bool
) -> Mask:
    """By job. A price counts on each result outside a loop being kept for a recovery."""
    template = layout.template
    limits = np.where(template.job_runs > 1, LOOP_JOB_SECONDS, (not is_priced) * OTHER_JOB_SECONDS)
    short: Mask = seconds <= limits * scale_of(size)
    if streamed:
        # A window's task keeps a tile of the file for several iterations.
        short &= [bool(j.window) or not any(m in streamed for m in j.reads) for j in template.jobs]
    return short


def overhead_share(tasks: NDArray[np.int64] | int) -> Floats:
    """For short jobs of so many tasks."""
    return np.where(tasks > 1, EXCHANGE_RATIO, STEP_RATIO)


def spared_seconds(tasks: NDArray[np.int64], slots: int, task_seconds: float) -> Floats:
    seconds: Floats = np.ceil(tasks / slots) * (1 - overhead_share(tasks)) * task_seconds
    return seconds
