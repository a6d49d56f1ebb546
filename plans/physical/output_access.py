"""A large result of the last job can be written while it is computed, and then takes no room.

The time model and the runtime both ask here.
"""

import math

from cumulon.plans.lowering.jobs import ROWS, Job, Read
from cumulon.plans.physical.layout import Block, Layout


def streamed_output(layout: Layout, memory_bytes: float) -> int | None:
    """The matrix, if there is one. `memory_bytes` is all nodes' memory for tiles."""
    template = layout.template
    if not (template.script and isinstance(job := template.script[-1], Job)):
        return None
    stored, names = template.matrices[job.output], list(template.outputs.values())
    is_plain = stored.density is None and layout.parts(job.output) == 1 and not job.is_symmetric
    is_large = stored.nbytes > memory_bytes / 2
    return job.output if is_plain and is_large and names.count(job.output) == 1 else None


def in_bands(job: Job, layout: Layout, blocks: list[Block], most_bytes: float) -> list[Block]:
    """Cut the blocks into bands of rows, from the top down, since a file takes whole rows.

    A band is no smaller than an operand that each band reads again.
    """
    again = (v.step.op for v in job.visits if not v.spans[ROWS])
    most_bytes = max(
        [most_bytes, *(layout.extent(op.matrix)[1] for op in again if isinstance(op, Read))]
    )
    tiles, nbytes = layout.extent(job.output)
    bands = []
    for block in blocks:
        height = max(math.floor(most_bytes * tiles / nbytes / len(block.columns)), 1)
        for top in range(0, len(block.rows), height):
            mask = None if block.mask is None else block.mask[top : top + height]
            bands.append(block._replace(rows=block.rows[top : top + height], mask=mask))
    return sorted((band for band in bands if band.size), key=lambda band: band.rows[0])
