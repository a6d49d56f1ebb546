"""Whether partitioning a program's graph would pay for itself, or has."""

import math
from dataclasses import replace

from cumulon.optimizer.model.workload import Workload
from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import StoredMatrix, Template
from cumulon.plans.operators.products import TwoSided
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.time_model.short_jobs import EXCHANGE_RATIO
from cumulon.plans.time_model.splitter import Splitter
from cumulon.tiles.formats.graph_parts.layout import MAX_PARTS
from cumulon.tiles.formats.graph_parts.sources import PartitionedGraph
from cumulon.tiles.parts import PartGraph, fetched_share, group_parts
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_seconds

EDGES_PER_SECOND = 1.2e6
"""Of `partition` with METIS on one core, from `experiments.micro_partitions`."""
SAVED_SHARE = 0.5
"""Of the traffic. It is the least that is expected of a graph with locality."""
PARTS_A_NODE, TILES_A_PART = 16, 4
"""The parts that it takes to save so much, and the tiles that a job then reads for each."""
SHARE_WORTH_TELLING = 0.05
"""Of the run's time."""
USELESS_FETCHED_SHARE = 0.9


def about_partitioning(workload: Workload) -> list[str]:
    template, nodes = workload.layout.template, workload.size.nodes
    if nodes == 1:
        return []
    if template.parts:
        return [_about_parts(parts, nodes) for parts in template.parts.values()]
    if (graph := _iterated_graph(template)) is None:
        return []
    saved_seconds = _saved_seconds(workload, graph)
    if saved_seconds < SHARE_WORTH_TELLING * SECONDS_PER_HOUR * workload.full_hours.sum():
        return []
    once_seconds = math.prod(graph.shape) * (graph.density or 0) / EDGES_PER_SECOND
    runs = math.ceil(once_seconds / saved_seconds)
    return [
        f"If the graph {graph.name} has locality, as meshes and maps do, cm.algorithms.partition "
        f"into {min(PARTS_A_NODE * nodes, MAX_PARTS):,} parts "
        f"pays for itself {'in the first run' if runs <= 1 else f'after about {runs:,} runs'}. It "
        f"takes about {format_seconds(once_seconds)} on this computer, once, and halving the "
        f"traffic between nodes would save {format_seconds(saved_seconds)} a run."
    ]


def _about_parts(parts: PartGraph, nodes: int) -> str:
    if parts.count < nodes:
        return (
            f"The graph has only {format_count(parts.count, 'part')}, so some of the {nodes:,} "
            "nodes get none. Partition it into more."
        )
    share = fetched_share(parts.entries, group_parts(parts.entries, [1] * nodes))
    if share > USELESS_FETCHED_SHARE:
        return (
            f"On {nodes:,} nodes, the graph's parts border on nearly all others. They make loading "
            "quicker, but save almost no traffic."
        )
    return (
        f"With the graph's parts, each of the {nodes:,} nodes needs {share:.0%} of the others' "
        "values."
    )


def _iterated_graph(template: Template) -> StoredMatrix | None:
    """The largest square sparse input, if a loop multiplies by a matrix of its shape."""
    graphs = [
        matrix
        for leaf, matrix in zip(template.inputs, template.matrices, strict=False)
        if matrix.density is not None and matrix.shape[0] == matrix.shape[1]
        if not isinstance(leaf.source, PartitionedGraph)
        if any(_multiplies_by(job, matrix) for job in template.jobs if job.runs > 1)
    ]
    return max(graphs, key=lambda matrix: matrix.nbytes, default=None)


def _multiplies_by(job: Job, graph: StoredMatrix) -> bool:
    products = (gather for visit in job.visits for gather in visit.within)
    operands = (each for g in products if isinstance(g.op, TwoSided) for each in g.operands)
    return any(each.shape == graph.shape and each.density is not None for each in operands)


def _saved_seconds(workload: Workload, graph: StoredMatrix) -> float:
    """In the loops' jobs along the graph's vertices: a share of what a network without limit would
    spare them, less the overhead of the parts."""
    template, policy = workload.layout.template, StorePolicy(store=workload.store)
    unlimited = [replace(each, network_bytes_per_second=1e18) for each in workload.machines]
    slow, fast = (
        Splitter(template, primary, transient_machine=transient, policy=policy)
        .measure(workload.layout, workload.size, workload.streamed)
        .job_seconds
        for primary, transient in (workload.machines, unlimited)
    )
    length = graph.shape[0]
    runs = [
        job.runs * (job.runs > 1 and length in (*job.shape, job.inner)) for job in template.jobs
    ]
    machine = workload.machines[-1]
    part_seconds = EXCHANGE_RATIO * machine.task_seconds + TILES_A_PART * machine.tile_seconds
    return float((SAVED_SHARE * (slow - fast) - PARTS_A_NODE * part_seconds / machine.slots) @ runs)
