"""Keeps a matrix on a cluster's primary store between runs."""

import gc

import numpy as np

from cumulon.api.run import carry_out
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.plans.ir.leaves import Input
from cumulon.plans.lowering.estimates import SOURCE_SKETCHES, Estimates
from cumulon.runtime.cluster import Cluster
from cumulon.runtime.execute import Execution
from cumulon.runtime.persisted import HOMES, Persisted, free, keep_while_used
from cumulon.runtime.preparation import require_data
from cumulon.tiles.grid import Index
from cumulon.tiles.store.tile_store import WHOLE, TileKey


def persist(matrix: Matrix, cluster: Cluster, tile: int | None) -> Matrix:
    program = Program(output=matrix)
    template = program.template
    require_data(template)
    if HOMES:
        # What is left of an earlier run may be the last to refer to a dropped matrix.
        gc.collect()
    execution = Execution(template, cluster, None, tile)
    coordinator = carry_out(execution, None)
    number = coordinator.history.bound[template.outputs["output"]]
    grid = execution.layout.grid(template.outputs["output"])
    holders: dict[Index, tuple[str, ...]] = dict.fromkeys(np.ndindex(grid.counts), ())
    for node, held in coordinator.holdings.items():
        for layer, row, column in held[number].tolist() if number in held else ():
            if layer == WHOLE:
                first = coordinator.inventory.holder(TileKey(number, WHOLE, row, column)) == node
                known = holders[row, column]
                holders[row, column] = (node, *known) if first else (*known, node)
    estimates = Estimates([matrix.node], always=True)
    facts = matrix.shape, matrix.dtype, estimates.density(matrix.node)
    source = Persisted(execution.name, number, grid, holders, *facts)
    keep_while_used(source, execution.cluster)
    if sketch := estimates.sketches.get(matrix.node):
        SOURCE_SKETCHES[source] = sketch
    leaf = Input(
        None,
        source,
        row_labels=matrix.row_labels,
        column_labels=matrix.column_labels,
        made_from=tuple(program.loaded_paths),
    )
    return Matrix.from_leaf(leaf, matrix.shape, matrix.dtype)


def unpersist(matrix: Matrix) -> None:
    leaf = matrix.node.op
    if isinstance(leaf, Input) and isinstance(leaf.source, Persisted):
        free(leaf.source)
