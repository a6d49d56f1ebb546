"""Figures for each job of a timeline, whichever store is durable."""

import math
from collections.abc import Callable

import numpy as np

from cumulon.optimizer.model.timeline import Timeline, make_timeline
from cumulon.optimizer.model.workload import Operand
from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import ClusterSize
from cumulon.tiles.grid import Floats


def alone_size(size: ClusterSize) -> ClusterSize:
    """The nodes in whose hours work is counted: the primary ones or, without any, all."""
    return size._replace(transient=0) if size.primary else size


def result_bytes_of(template: Template) -> Floats:
    return _by_occurrence(template, lambda job: template.matrices[job.output].nbytes)


def parts_of(layout: Layout) -> Floats:
    return _by_occurrence(layout.template, lambda job: layout.split(job).inner)


def tasks_of(layout: Layout) -> Floats:
    return _by_occurrence(layout.template, lambda job: layout.split(job).tasks)


def _by_occurrence(template: Template, value_of: Callable[[Job], float]) -> Floats:
    return np.array([value_of(each.job) for each in make_timeline(template).occurrences], float)


def operand_reads(
    layout: Layout, timeline: Timeline, primary_shares: Floats, policy: StorePolicy
) -> tuple[list[list[Operand]], Floats]:
    """For each job: the jobs that it reads, and the bytes that it draws from the primary store."""
    matrices, occurrences = layout.template.matrices, timeline.occurrences
    operands: list[list[Operand]] = [[] for _ in occurrences]
    egress_bytes = np.zeros(len(occurrences))
    uncached: dict[tuple[str, int], float] = {}
    caches_reads, writes_home = policy.caches_reads, policy.writes_home
    for at, occurrence in enumerate(occurrences):
        job, repeats, primary_share = occurrence.job, occurrence.repeats, primary_shares.item(at)
        caching_share, tasks = primary_share * caches_reads, layout.split(job).tasks
        for matrix, factor in layout.read_factors[job.number - 1].items():
            if (made := occurrence.operands.get(matrix)) is not None:
                maker = occurrences[made]
                # The instances that a stretch reads: one for each of its own loop's iterations.
                is_fresh = maker.loop and maker.loop is occurrence.loop
                instances = (
                    occurrence.iterations * maker.repeats / maker.iterations if is_fresh else 1
                )
                passes = max(1, repeats / instances)
                reads = factor * passes
                unread = _unread(tasks, caching_share, factor) if caching_share else 1.0
                operands[at].append(Operand(made, reads, 1 - caching_share, unread**passes))
                if writes_home:
                    continue
                source, copies = ("job", made), layout.parts(maker.job.output) * instances
            elif matrix in occurrence.inputs:
                source, copies = ("input", occurrence.inputs[matrix]), 1
                reads = factor * (repeats if matrix == source[1] else 1)
            else:
                continue
            if tasks == 1:
                continue
            leaving = reads * (1 - primary_share)
            if caches_reads:
                # A tile leaves once, at its first transient read.
                leaving = uncached.setdefault(source, 1) * (1 - primary_share**reads)
                uncached[source] -= leaving
            egress_bytes[at] += leaving * copies * matrices[matrix].nbytes
    return operands, egress_bytes


def _unread(tasks: int, share: float, readers: float) -> float:
    """The chance that none of a tile's readers is among a share of the tasks. The readers are
    different tasks, which matters when there are few."""
    others = (1 - share) * tasks
    if readers <= 1:
        return float((1 - share) ** readers)
    if readers >= others + 1:
        return 0.0
    ways = (math.lgamma(n + 1) - math.lgamma(n - readers + 1) for n in (others, tasks))
    return math.exp(next(ways) - next(ways))
