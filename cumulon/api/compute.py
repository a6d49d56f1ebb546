"""Turns matrices into arrays, without a program of their own."""

from typing import Any

from cumulon.api.run import run
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.program import Program
from cumulon.plans.ir.expression import all_expressions
from cumulon.plans.ir.leaves import Input
from cumulon.runtime.cluster import Cluster
from cumulon.tiles.errors import BadTypeError, TooLargeError
from cumulon.tiles.sparse import as_dense
from cumulon.tiles.units import format_bytes, format_flops

SMALL_RUN_FLOPS = 1e11
SMALL_RUN_BYTES = 2**30


def compute(*matrices: Any, cluster: Cluster | None = None, tile: int | None = None) -> Any:
    """Compute matrices together, sharing common work. Returns a tuple of arrays."""
    if not matrices:
        return ()
    outputs = {f"output{number}": matrix for number, matrix in enumerate(matrices, 1)}
    return tuple(run(Program(**outputs), cluster, tile=tile).values())


def compute_if_small(matrix: Matrix) -> Any:
    inputs = (node.op for node in all_expressions([matrix.node]) if isinstance(node.op, Input))
    if matrix.node.scope or any(leaf.source is None for leaf in inputs):
        raise BadTypeError(
            f"{user_line()}: NumPy, SciPy or pandas asked for the values of a matrix that has none "
            "yet. Use cumulon's own function, or wrap the other operand in cm.asarray"
        )
    program = Program(output=matrix)
    flops, nbytes = program.template.flops, sum(m.nbytes for m in program.template.matrices)
    nbytes = max(nbytes, matrix.size * matrix.dtype.itemsize)
    if flops > SMALL_RUN_FLOPS or nbytes > SMALL_RUN_BYTES:
        raise TooLargeError(
            f"turning this matrix into an array takes {format_flops(flops)} over "
            f"{format_bytes(nbytes)}, too much to start silently; call .compute()"
        )
    value = run(program)["output"]
    return as_dense(value) if matrix.ndim else value
