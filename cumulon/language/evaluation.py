"""Runs the expression of one matrix, for `Matrix.compute`, `persist` and `__array__`.

It loads the runtime, so `Matrix` imports it only at first use.
"""

import gc
from typing import Any

from cumulon.language.origins import user_line
from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.ir.leaves import Input
from cumulon.plans.lowering.estimates import SOURCE_SKETCHES, Estimates
from cumulon.plans.lowering.template import Template
from cumulon.plans.lowering.template_cache import compile_cached
from cumulon.reports.text.progress import progress_bar
from cumulon.runtime.cluster import Cluster
from cumulon.runtime.durable.manifest import RunIdentity
from cumulon.runtime.execute import Execution
from cumulon.runtime.options import RunOptions
from cumulon.runtime.outputs import Output, Outputs, require_returnable
from cumulon.runtime.persisted import CLUSTER_OF, Persisted, free, keep_while_used
from cumulon.runtime.preparation import require_data
from cumulon.tiles.errors import BadTypeError, TooLargeError
from cumulon.tiles.sparse import as_dense
from cumulon.tiles.units import format_bytes, format_flops

SMALL_RUN_FLOPS = 1e11
SMALL_RUN_BYTES = 2**30
_NAME = "output"

Shape = tuple[int, ...]


def compute(expression: Expression, shape: Shape, cluster: Cluster | None, tile: int | None) -> Any:
    return _run(_compile(expression), expression, shape, cluster, tile)


def compute_if_small(expression: Expression, shape: Shape) -> Any:
    """For an implicit conversion to an array, which must not start a long run."""
    inputs = (each.op for each in all_expressions([expression]) if isinstance(each.op, Input))
    if expression.scope or any(leaf.source is None for leaf in inputs):
        raise BadTypeError(
            f"{user_line()}: NumPy, SciPy or pandas asked for the values of a matrix that has none "
            "yet. Use cumulon's own function, or wrap the other operand in cm.asarray"
        )
    template = _compile(expression)
    dense_bytes = expression.shape[0] * expression.shape[1] * expression.dtype.itemsize
    nbytes = max(sum(matrix.nbytes for matrix in template.matrices), dense_bytes)
    if template.flops > SMALL_RUN_FLOPS or nbytes > SMALL_RUN_BYTES:
        raise TooLargeError(
            f"turning this matrix into an array takes {format_flops(template.flops)} over "
            f"{format_bytes(nbytes)}, too much to start silently; call .compute()"
        )
    value = _run(template, expression, shape, None, None)
    return as_dense(value) if shape else value


def persist(expression: Expression, shape: Shape, cluster: Cluster, tile: int | None) -> Persisted:
    template = _compile(expression)
    require_data(template)
    if CLUSTER_OF:
        # Garbage from an earlier run may hold the last reference to a dropped matrix.
        gc.collect()
    execution = Execution(template, cluster, RunOptions(tile=tile))
    with progress_bar("Running") as on_progress:
        coordinator = execution.run(None, on_progress)
    matrix = template.outputs[_NAME]
    instance, grid = coordinator.history.bound[matrix], execution.layout.grid(matrix)
    holders = coordinator.final_holders(instance)
    estimates = Estimates([expression], always=True)
    density = estimates.density(expression)
    source = Persisted(execution.name, instance, grid, holders, shape, expression.dtype, density)
    keep_while_used(source, execution.cluster)
    if sketch := estimates.sketches.get(expression):
        SOURCE_SKETCHES[source] = sketch
    return source


def unpersist(expression: Expression) -> None:
    if isinstance(expression.op, Input) and isinstance(expression.op.source, Persisted):
        free(expression.op.source)


def _compile(expression: Expression) -> Template:
    return compile_cached({_NAME: expression}, rewrite=True, densities=())


def _run(
    template: Template,
    expression: Expression,
    shape: Shape,
    cluster: Cluster | None,
    tile: int | None,
) -> Any:
    require_data(template)
    wanted = {_NAME: Output.of(expression, shape)}
    require_returnable(template, wanted)
    identity = RunIdentity(template, [expression])
    execution = Execution(template, cluster, RunOptions(tile=tile), identity)
    outputs = Outputs(execution.layout, wanted, {})
    with progress_bar("Running") as on_progress:
        execution.run(outputs, on_progress)
    return outputs.finish()[_NAME]
