"""The stages of a run without a hit. Each ends before the next begins."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from cumulon.plans.template import Template


class Kind(Enum):
    LOAD = auto()
    JOB = auto()
    SYNC = auto()
    CLOSING_SYNC = auto()
    COLLECT = auto()


class Stage(NamedTuple):
    kind: Kind
    reached: int
    """The number of the last job that has begun."""
    matrices: tuple[int, ...]


def calm_stages(template: Template, syncs: Collection[int], collect: bool) -> list[Stage]:
    stages = [Stage(Kind.LOAD, 0, tuple(range(len(template.inputs))))]
    for job in template.jobs:
        stages.append(Stage(Kind.JOB, job.number, (job.output,)))
        if job.number in syncs:
            stages.append(Stage(Kind.SYNC, job.number, (job.output,)))
    outputs = tuple(dict.fromkeys(template.outputs.values()))
    stages.append(Stage(Kind.CLOSING_SYNC, len(template.jobs), outputs))
    if collect:
        stages.append(Stage(Kind.COLLECT, len(template.jobs), outputs))
    return stages
