"""What a run's tasks tell of its nodes' speed, and what they do not.

A node times each task's arithmetic apart from its waits for tiles. The first corrects the rates of
those kernels that took a good part of it. The second corrects the bucket's or the network's rate.
"""

import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cumulon.plans.physical.input_access import file_layout, stream_bytes
from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.job_cases import JobCases
from cumulon.plans.time_model.task_model import TaskModel
from cumulon.runtime.scheduler.task_times import Setting, TaskTotals
from cumulon.tiles.grid import Floats

MIN_TASKS, MIN_SECONDS = 4, 30.0
"""The least evidence for a rate: so many tasks, which took so long together."""
MIN_TASK_SECONDS = 0.2
"""Shorter tasks show mostly overheads."""
MIN_SHARE = 0.25
"""Of the tasks' time. A smaller part is lost in the errors of the rest."""
TIE_WEIGHT = 0.003
"""How strongly kernels that always run together are given the same correction."""
LINK_RATIOS: list[float] = np.geomspace(1 / 8, 32, 257).tolist()

KERNELS = {
    "products": ("flops_per_second",),
    "passes": ("elements_per_second", "store_bytes_per_second"),
    "sparse products": ("sparse_flops_per_second",),
}
LINKS = "bucket", "network"

Samples = Mapping[tuple[Setting, int], TaskTotals]


class Correction(NamedTuple):
    ratios: dict[str, float]
    """For the kernels and links that were measured: the real time over the profile's."""
    tasks: int
    waited_share: float

    def applied_to(self, machine: Machine) -> Machine:
        return with_ratios(machine, self.ratios)


def with_ratios(machine: Machine, ratios: Mapping[str, float]) -> Machine:
    # Rates that follow another by default must not follow its correction.
    machine = replace(
        machine, sparse_flops_per_second=machine.sparse_rate, bucket=machine.bucket_speed
    )
    rates = KERNELS | {"network": ("network_bytes_per_second",)}
    changes = {
        name: getattr(machine, name) / ratio
        for part, ratio in ratios.items()
        for name in rates.get(part, ())
    }
    return replace(machine, **changes, bucket=machine.slowed(ratios.get("bucket", 1)).bucket)


def measure(samples: Samples, machine: Machine, links: tuple[str, ...] = LINKS) -> Correction:
    """`links` are those that waits can be blamed on."""
    useful = {key: totals for key, totals in samples.items() if _tells(*key, totals, machine)}
    ratios = _kernel_ratios(useful, machine)
    for link in links:
        theirs = {key: t for key, t in useful.items() if _streams(*key) == (link == "bucket")}
        if ratio := _link_ratio(theirs, with_ratios(machine, ratios), link):
            ratios[link] = ratio
    waited_share = sum(t.waited_seconds for t in useful.values()) / (_seconds(useful) or 1)
    return Correction(ratios, sum(totals.tasks for totals in useful.values()), waited_share)


def measured_share(correction: Correction, layout: Layout, runs: Floats, machine: Machine) -> float:
    """Of the arithmetic in so many runs of each job, the part whose speed is now known."""
    by_kernel = _kernel_seconds(layout, machine) @ (runs * [split.tasks for split in layout.splits])
    is_known = [kernel in correction.ratios for kernel in KERNELS]
    return float(by_kernel @ is_known / max(by_kernel.sum(), 1e-300))


def _tells(setting: Setting, job: int, totals: TaskTotals, machine: Machine) -> bool:
    """A profile is of a node with all slots busy."""
    fills_slots = 2 * setting.layout.splits[job - 1].tasks > setting.nodes * machine.slots
    seconds = totals.busy_seconds + totals.waited_seconds
    return fills_slots and seconds >= MIN_TASK_SECONDS * totals.tasks


def _streams(setting: Setting, job: int) -> bool:
    return not setting.streamed.isdisjoint(setting.layout.template.jobs[job - 1].reads)


def _seconds(samples: Samples) -> float:
    return sum(totals.busy_seconds + totals.waited_seconds for totals in samples.values())


def _is_enough(samples: Samples) -> bool:
    return sum(t.tasks for t in samples.values()) >= MIN_TASKS and _seconds(samples) >= MIN_SECONDS


def _kernel_ratios(samples: Samples, machine: Machine) -> dict[str, float]:
    # While tasks mostly wait, the cores are busy with the transfers.
    samples = {
        key: totals
        for key, totals in samples.items()
        if totals.busy_seconds >= MIN_SHARE * (totals.busy_seconds + totals.waited_seconds)
    }
    if not _is_enough(samples):
        return {}
    layouts = {setting.layout for setting, _ in samples}
    by_kernel = {layout: _kernel_seconds(layout, machine) for layout in layouts}
    whole = {layout: _task_seconds(layout, machine) for layout in layouts}
    rows = [
        _largest_tasks(setting.layout, job, totals)
        * np.append(by_kernel[setting.layout][:, job - 1], whole[setting.layout][job - 1])
        for (setting, job), totals in samples.items()
    ]
    parts, predicted = np.array(rows)[:, :-1], np.array(rows)[:, -1]
    is_known = parts.sum(axis=0) >= MIN_SHARE * predicted.sum()
    parts = parts[:, is_known]
    busy = np.array([totals.busy_seconds for totals in samples.values()])
    # The other kernels count as predicted, but cannot explain more than their share.
    theirs = np.maximum(busy - (predicted - parts.sum(axis=1)), busy * MIN_SHARE)
    if not is_known.any():
        return {}
    common, weights = theirs.sum() / parts.sum(), predicted**-0.5
    tie = math.sqrt(TIE_WEIGHT * predicted.sum()) * np.eye(parts.shape[1])
    left_over = np.append(weights * (theirs - common * parts.sum(axis=1)), np.zeros(len(tie)))
    ratios = common + np.linalg.lstsq(np.vstack([weights[:, None] * parts, tie]), left_over)[0]
    names = [name for name, known in zip(KERNELS, is_known, strict=True) if known]
    return dict(zip(names, np.maximum(ratios, common / 8).tolist(), strict=True))


def _link_ratio(samples: Samples, machine: Machine, link: str) -> float | None:
    """The one that explains the tasks' whole time. None if that hardly depends on the link."""
    if not _is_enough(samples):
        return None

    def predicted(ratio: float) -> float:
        changed, settings = with_ratios(machine, {link: ratio}), {key[0] for key in samples}
        known = {s: _task_seconds(s.layout, changed, s.nodes, s.streamed) for s in settings}
        return sum(
            _largest_tasks(setting.layout, job, totals) * float(known[setting][job - 1])
            for (setting, job), totals in samples.items()
        )

    seconds, waited = _seconds(samples), sum(t.waited_seconds for t in samples.values())
    least = predicted(1e-6)
    was_expected_to_wait = least < (1 - MIN_SHARE) * predicted(1)
    if not (waited >= MIN_SHARE * seconds or was_expected_to_wait):
        return None
    at = bisect(LINK_RATIOS, max(seconds, 1.02 * least), key=predicted)
    return LINK_RATIOS[at] if at < len(LINK_RATIOS) else None


def _task_seconds(
    layout: Layout, machine: Machine, nodes: int = 1, streamed: frozenset[int] = frozenset()
) -> Floats:
    """Of each job's largest task, without the time to send it."""
    template = layout.template
    files = tuple((m, file_layout(template, m, stream_bytes(machine))) for m in streamed)
    sizes, cases = JobCases.of(template, False).with_splits(layout.tiling, files, layout.splits)
    whole = TaskModel(sizes, machine).task_seconds(nodes)
    seconds: Floats = whole[cases] - machine.task_seconds
    return seconds


def _kernel_seconds(layout: Layout, machine: Machine) -> Floats:
    """By kernel and job."""
    usual = _task_seconds(layout, machine)
    doubled = (_task_seconds(layout, with_ratios(machine, {kernel: 2})) for kernel in KERNELS)
    return np.maximum([seconds - usual for seconds in doubled], 0)


def _largest_tasks(layout: Layout, number: int, totals: TaskTotals) -> float:
    """How many of the job's largest task would do as much."""
    job = layout.template.jobs[number - 1]
    tiling, share = layout.tiling, 1.0
    for length, groups in zip((*job.shape, job.inner), layout.split(job), strict=True):
        if length > 1:
            share *= min(math.ceil(tiling.count(length) / groups) * tiling.edge(length) / length, 1)
    return totals.job_share / share
