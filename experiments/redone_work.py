"""How much work the loss of one node in three undoes, with no sync."""

import os
import signal
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.tiles.kernels.products import Multiplier
from experiments._support.common import experiment

MULTIPLIES, KILLED_AT = 12, 0.7


def _count_products(log: str, fatal_flops: float | None) -> None:
    """On a node: log each product's flops as it starts, in a file that outlives the node. The
    victim kills itself, in mid-task, once the nodes together have done `fatal_flops`."""
    add_product = Multiplier.add_product

    def counted(self: Multiplier, total: Any, left: Any, right: Any) -> Any:
        with Path(log).open("a", encoding="ascii") as file:
            print(2 * left.shape[0] * left.shape[1] * right.shape[1], file=file)
        product = add_product(self, total, left, right)
        if fatal_flops and sum(map(int, Path(log).read_text("ascii").split())) >= fatal_flops:
            os.kill(os.getpid(), signal.SIGKILL)
        return product

    Multiplier.add_product = counted  # type: ignore[method-assign]


def _share_redone(matrices: Any, victim: int) -> float:
    needed_flops = MULTIPLIES * 2 * len(matrices[0]) ** 3
    with TemporaryDirectory() as folder, cm.LocalCluster(primary=1, transient=2) as cluster:
        log = Path(folder, "flops")
        for number, node in enumerate(cluster.nodes):
            fatal_flops = KILLED_AT * needed_flops if number == victim else None
            cluster.connection.client.run(
                _count_products, str(log), fatal_flops, workers=[node.address]
            )
        X, *others = map(cm.asarray, matrices)
        for other in others:
            X = X @ other
        result = cm.run(cm.Program(X=X), cluster)
        assert (result.stats["hits"], result.stats["syncs"], result.stats["forced_syncs"]) == (
            1,
            [],
            0,
        )
        probe = np.ones(len(matrices[0]))
        assert np.allclose(probe @ result["X"], np.linalg.multi_dot([probe, *matrices]))
        return sum(map(int, log.read_text("ascii").split())) / needed_flops - 1


@experiment
def main(quick: bool) -> dict[str, Any]:
    """A chain of 12 multiplies of 2048 x 2048 matrices on 1 + 2 nodes. One transient node dies at
    70% of the flops. Every product of tiles that any node starts is counted.
    """
    size, runs = (1200, 1) if quick else (2048, 10)
    matrices = np.random.default_rng(0).normal(size=(MULTIPLIES + 1, size, size)) / size**0.5
    shares = [round(_share_redone(matrices, 1 + run % 2), 4) for run in range(runs)]
    return {
        "kind": "measured",
        "redone": shares,
        "mean": statistics.mean(shares),
        "worst": max(shares),
    }


if __name__ == "__main__":
    main()
