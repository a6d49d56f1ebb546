"""What a job is spared because nodes own the parts of a graph."""

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import Template
from cumulon.plans.operators.products import Product
from cumulon.plans.operators.reductions import Reduction
from cumulon.tiles.parts import fetched_share, group_parts


class PartReads:
    """One figure serves all node counts: that for two, whose borders are the widest."""

    def __init__(self, template: Template) -> None:
        self._matrices, self._inputs = template.matrices, len(template.inputs)
        self._fetched = {
            length: fetched_share(parts.entries, group_parts(parts.entries, [1, 1]))
            for length, parts in template.parts.items()
        }

    def shares(self, job: Job, matrix: int) -> tuple[float, float]:
        """Of what it would otherwise read of the matrix: from other nodes, and in tiles."""
        if not self._fetched:
            return 1, 1
        shape, gathers = (
            self._matrices[matrix].shape,
            {id(g): g for v in job.visits for g in v.within},
        )
        if (length := max(shape)) not in self._fetched:
            return 1, 1
        if touched := [g.touched for g in gathers.values() if g.touched]:
            filled = max(each.filled_share for each in touched)
            if min(shape) < length:
                return self._fetched[length], 1
            # The graph itself may start on the primary store.
            return 1, filled
        is_aligned = not gathers or bool(job.inner_groups)
        is_summed = all(isinstance(g.op, Product | Reduction) for g in gathers.values())
        return 0 if is_aligned and is_summed and matrix >= self._inputs else 1, 1
