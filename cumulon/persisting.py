"""Keeps a matrix on a cluster's primary store between runs."""

import numpy as np

from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.plans.leaves import Input
from cumulon.running import carry_out
from cumulon.runtime.cluster import Cluster
from cumulon.runtime.execution import Execution
from cumulon.runtime.persisted import HOMES, Persisted
from cumulon.runtime.preparation import require_data
from cumulon.tiles.errors import warn
from cumulon.tiles.grid import Index
from cumulon.tiles.store import WHOLE, TileKey


def persist(matrix: Matrix, cluster: Cluster, tile: int | None) -> Matrix:
    template = Program(output=matrix).template
    require_data(template)
    execution = Execution(template, cluster, None, tile)
    warn(*template.warnings)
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
    facts = matrix.shape, matrix.dtype, matrix.node.density
    source = Persisted(execution.name, number, grid, holders, *facts)
    HOMES[source] = execution.cluster
    leaf = Input(None, source, row_labels=matrix.row_labels, column_labels=matrix.column_labels)
    return Matrix.from_leaf(leaf, matrix.shape, matrix.dtype)


def unpersist(matrix: Matrix) -> None:
    leaf = matrix.node.op
    if isinstance(leaf, Input) and isinstance(leaf.source, Persisted) and leaf.source in HOMES:
        HOMES.pop(leaf.source).release(leaf.source.run)
