"""What a notebook shows of the objects whose own layers cannot draw. Nothing is computed."""

from contextlib import suppress

from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.plans.ir.expression import all_expressions
from cumulon.plans.lowering.estimates import estimated_density
from cumulon.plans.resources import ClusterSize
from cumulon.reports.notebook import matrix_html, plan_html, program_html
from cumulon.runtime import host
from cumulon.runtime.preparation import choose_layout
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.sparse import stored_bytes
from cumulon.tiles.units import format_bytes, format_shape

__all__ = ["describe_matrix", "plan_html", "program_html"]

MAX_LAID_OUT_NODES = 300
"""A larger graph would keep the cell waiting for its tile grid."""


def describe_matrix(matrix: Matrix) -> str:
    node, grid = matrix.node, None
    density = estimated_density(node)
    stored = "Dense" if density is None else f"Sparse, density {density:.3g}"
    facts = [
        ("cumulon.Matrix", f"{format_shape(matrix.shape)}, {matrix.dtype}"),
        (stored, format_bytes(stored_bytes(node.shape, node.dtype, density))),
    ]
    if len(all_expressions([node])) <= MAX_LAID_OUT_NODES:
        with suppress(CumulonError):
            template, size = Program(output=matrix).template, ClusterSize(1, 0)
            layout = choose_layout(template, host.node_machine(size), size, None, None).layout
            grid = layout.grid(template.outputs["output"])
    return matrix_html(facts, grid)
