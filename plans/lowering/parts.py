"""Tells the jobs on a graph in parts which of its tiles they can skip, and where to split sums."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cumulon.plans.lowering.empty_tiles import empty_results
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Step
from cumulon.plans.lowering.template import SMALL_RESULT_BYTES, Template
from cumulon.plans.lowering.touched import Touched
from cumulon.plans.operators.gather import Axis
from cumulon.plans.operators.graphs.frontiers import NextFrontier
from cumulon.plans.operators.graphs.independent_sets import FirstInRank
from cumulon.plans.operators.products import MovedMatMul, Product, TwoSided
from cumulon.plans.operators.reductions import Fold
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.grid import Mask, Tiling
from cumulon.tiles.parts import PartGraph


def with_parts(template: Template) -> Template:
    if not (parts := template.parts):
        return template
    tiling = Tiling({n: parts[n].cuts if n in parts else (0, n) for n in template.lengths})
    empty: dict[int, Mask] = {
        matrix: leaf.source.parts.entries_at(tiling.cuts[leaf.source.shape[0]]) == 0
        for matrix, leaf in enumerate(template.inputs)
        if isinstance(leaf.source, OrderedGraph)
    }
    script = list(template.script)
    for at, job in enumerate(script):
        if not isinstance(job, Job):
            continue
        empty[job.output] = empty_results(job.finish, tiling, empty.get)
        job = replace(job, finish=_skipping(job.finish, tiling, empty))
        is_small = template.matrices[job.output].nbytes <= SMALL_RESULT_BYTES
        is_sum = isinstance(job.bare, Product | Fold) and job.bare.merge
        if job.inner in parts and is_small and is_sum:
            # Each part is summed where it is, whichever parts a node has at the time.
            job = replace(job, inner_groups=parts[job.inner].count)
        script[at] = job
    return replace(template, script=tuple(script))


def _skipping(pipeline: Pipeline, tiling: Tiling, empty: Mapping[int, Mask]) -> Pipeline:
    def changed(step: Step) -> Step:
        if not isinstance(gathered := step.op, Gathered):
            return step
        operands = tuple(_skipping(each, tiling, empty) for each in gathered.operands)
        return replace(step, op=Gathered(gathered.op, operands, _touched(gathered, tiling, empty)))

    return Pipeline(tuple(map(changed, pipeline.steps)))


def _touched(gathered: Gathered, tiling: Tiling, empty: Mapping[int, Mask]) -> Touched | None:
    """Also for a graph with no empty tiles, since its jobs must not leave partial sums."""
    op = gathered.op
    keeps_nan = isinstance(op, MovedMatMul) and op.keeps_nan
    is_plain_product = isinstance(op, TwoSided) and not (op.split or keeps_nan)
    if not (is_plain_product or isinstance(op, Fold | NextFrontier | FirstInRank)):
        return None
    # With as many sources as nodes, a frontier is square too.
    for access in op.accesses(gathered.operands)[-1 if isinstance(op, NextFrontier) else 0 :]:
        operand = gathered.operands[access.operand]
        length, cuts = operand.shape[0], tiling.cuts[operand.shape[0]]
        if operand.density is None or operand.shape != (length, length) or len(cuts) == 2:
            continue
        needed = ~empty_results(operand, tiling, empty.get)
        needed = needed if access.rows is Axis.INNER else needed.T
        every = np.arange(len(needed))
        # Each result needs some term, and a reduction must see that there are zeros.
        needed[needed.argmin(axis=0) if isinstance(op, Fold) else every, every] = True
        return Touched(access, PartGraph(cuts, needed))
    return None
