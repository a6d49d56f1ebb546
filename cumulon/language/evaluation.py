"""Runs expressions outside a program: for `compute` and `persist`, and where Python needs values.

It loads the runtime, so `Matrix` imports it only at first use.
"""

import gc
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cumulon.language.lazy_ways import lazy_way
from cumulon.language.origins import user_line
from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.ir.leaves import Input
from cumulon.plans.lowering.estimates import SOURCE_SKETCHES, Estimates
from cumulon.plans.lowering.template import Template
from cumulon.plans.lowering.template_cache import compile_cached
from cumulon.plans.time_model.least_time import least_slot_seconds
from cumulon.reports.text.progress import progress_bar
from cumulon.runtime.cluster import Cluster
from cumulon.runtime.durable.manifest import RunIdentity
from cumulon.runtime.execute import Execution
from cumulon.runtime.host import local_machine
from cumulon.runtime.options import RunOptions
from cumulon.runtime.outputs import Output, Outputs, require_returnable
from cumulon.runtime.persisted import CLUSTER_OF, Persisted, free, keep_while_used
from cumulon.runtime.preparation import require_data
from cumulon.tiles.errors import BadTypeError, CumulonError, TooLargeError
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import as_dense
from cumulon.tiles.units import format_bytes, format_duration, format_flops

SMALL_RUN_FLOPS = 1e11
SMALL_RUN_BYTES = 2**30
SMALL_RUN_SECONDS = 30
"""Of one core. Random numbers, sorts and most functions take far longer than their flops say."""
FREE_FLOPS = 1e8
"""Less takes no longer than finding out whether it is needed."""
CHEAP_FLOPS, CHEAP_BYTES, CHEAP_SECONDS = 1e9, 2**26, 5
_NAME = "output"

Shape = tuple[int, ...]


def compute(expression: Expression, shape: Shape, cluster: Cluster | None, tile: int | None) -> Any:
    return _run(_compile([expression]), [expression], [shape], cluster, tile)[0]


def lacks_data(expression: Expression) -> bool:
    inputs = (each.op for each in all_expressions([expression]) if isinstance(each.op, Input))
    return bool(expression.scope) or any(leaf.source is None for leaf in inputs)


def as_small_array(
    expression: Expression, shape: Shape, function: str | None, reason: str = ""
) -> Any:
    """For a library's `function`, or for a conversion that the program itself asks for."""
    why = f" ({reason})" if reason else ""
    subject = f"{function} has no lazy form here{why}, and" if function else "making a NumPy array"
    advice = lazy_way(function, lacks_option=bool(reason))
    if lacks_data(expression):
        raise BadTypeError(
            f"{user_line()}: {subject} needs the values of a matrix that has none yet. {advice}"
        )
    dense_bytes = expression.shape[0] * expression.shape[1] * expression.dtype.itemsize
    _require_small(template := _compile([expression]), subject, advice, dense_bytes)
    (value,) = _run(template, [expression], [shape])
    return as_dense(value) if shape else value


def compute_small(
    needed: Sequence[Expression], subject: str, advice: str, companions: Sequence[Expression] = ()
) -> list[Any]:
    """Each with two dimensions. Companions that would add much work count as too large."""
    expressions = [*needed, *companions]
    _require_small(template := _compile(expressions), subject, advice)
    if companions and template.flops > FREE_FLOPS and template.flops > 2 * _compile(needed).flops:
        raise TooLargeError("the companions would more than double the work")
    return _run(template, expressions, [each.shape for each in expressions])


def compute_if_cheap(expression: Expression) -> Any:
    """None if that takes a cluster or more than a moment, or fails: the real run then says why."""
    inputs = [each for each in all_expressions([expression]) if isinstance(each.op, Input)]
    sources = {each: getattr(each.op, "source", None) for each in inputs}
    if lacks_data(expression) or any(isinstance(each, Persisted) for each in sources.values()):
        return None
    in_memory = sum(e.nbytes for e, source in sources.items() if isinstance(source, ArraySource))
    if sum(each.nbytes for each in inputs) - in_memory + expression.nbytes > CHEAP_BYTES:
        return None
    with suppress(CumulonError):
        template = _compile([expression])
        is_small = template.matrix_bytes.sum() - in_memory <= CHEAP_BYTES
        if is_small and template.flops <= CHEAP_FLOPS and _core_seconds(template) <= CHEAP_SECONDS:
            return _run(template, [expression], [expression.shape])[0]
    return None


def _require_small(template: Template, subject: str, advice: str, least_bytes: int = 0) -> None:
    """Nothing but an explicit call may start a long run."""
    nbytes = max(sum(matrix.nbytes for matrix in template.matrices), least_bytes)
    if template.flops > SMALL_RUN_FLOPS or nbytes > SMALL_RUN_BYTES:
        work = f"{format_flops(template.flops)} over {format_bytes(nbytes)}"
    elif (seconds := _core_seconds(template)) > SMALL_RUN_SECONDS:
        work = f"about {format_duration(seconds)} on one core"
    else:
        return
    raise TooLargeError(
        f"{user_line()}: {subject} needs values that take {work}, too much to start silently. "
        f"{advice}. Or else call .compute()"
    )


def _core_seconds(template: Template) -> float:
    """At fixed rates, so that all computers refuse the same programs."""
    return least_slot_seconds(template, local_machine(1, SMALL_RUN_BYTES))


def persist(expression: Expression, shape: Shape, cluster: Cluster, tile: int | None) -> Persisted:
    template = _compile([expression])
    require_data(template)
    if CLUSTER_OF:
        # Garbage from an earlier run may hold the last reference to a dropped matrix.
        gc.collect()
    execution = Execution(template, cluster, RunOptions(tile=tile))
    with progress_bar("Running") as on_progress:
        coordinator = execution.run(None, on_progress)
    matrix = execution.layout.template.outputs[_NAME]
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


def _compile(expressions: Sequence[Expression]) -> Template:
    names = [_NAME, *(f"{_NAME}{number}" for number in range(2, len(expressions) + 1))]
    return compile_cached(dict(zip(names, expressions, strict=True)), rewrite=True, densities=())


def _run(
    template: Template,
    expressions: Sequence[Expression],
    shapes: Sequence[Shape],
    cluster: Cluster | None = None,
    tile: int | None = None,
) -> list[Any]:
    require_data(template)
    wanted = dict(zip(template.outputs, map(Output.of, expressions, shapes), strict=True))
    require_returnable(template, wanted)
    identity = RunIdentity(template, expressions)
    execution = Execution(template, cluster, RunOptions(tile=tile), identity)
    outputs = Outputs(execution.layout, wanted, {})
    with progress_bar("Running") as on_progress:
        execution.run(outputs, on_progress)
    arrays = outputs.finish()
    return [arrays[name] for name in wanted]
