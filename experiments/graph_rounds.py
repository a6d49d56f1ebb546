"""The rounds that the graph algorithms take, beside the estimates that plans go by."""

from typing import Any

import click
from scipy import sparse

import cumulon as cm
from cumulon.algorithms import connected_components, greedy_color, shortest_paths
from experiments._support.common import SHARED_DATA, experiment
from experiments.graph_speed import rmat


def rounds_of(G: cm.Matrix) -> dict[str, tuple[int, int]]:
    """Paths start at the node with the most edges."""
    busiest = int((G != 0).sum(axis=1).argmax().compute())
    source = busiest if G.row_labels is None else G.row_labels[busiest]
    results = {
        "unweighted paths": shortest_paths(G, source, unweighted=True).n_iter,
        "weighted paths": shortest_paths(abs(G), source).n_iter,
        "components": connected_components(G).n_iter,
        "colouring": greedy_color(G, 0).n_iter,
    }
    programs = {name: cm.Program(n_iter=n_iter) for name, n_iter in results.items()}
    return {
        name: (program.template.loops[-1].expected_iter, int(cm.run(program)["n_iter"]))
        for name, program in programs.items()
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Each pair is the estimated and the counted rounds."""
    graphs = {"R-MAT": cm.asarray(rmat(10 if quick else 16))}
    if not quick:
        if not (folder := SHARED_DATA / "matrices").is_dir():
            raise click.UsageError(f"this needs the graphs in {folder}")
        uniform = sparse.random_array((30_000, 30_000), density=10 / 30_000, rng=0, format="csr")
        graphs["uniform"] = cm.asarray(uniform)
        graphs["Wiki-Vote"] = cm.load(folder / "Wiki-Vote.txt", "edges", relabel=True)
        for name in ("bcspwr10", "bcsstk13", "cryg2500"):
            graphs[name] = cm.load(folder / f"{name}.mtx")
    return {"kind": "counted"} | {name: rounds_of(G) for name, G in graphs.items()}


if __name__ == "__main__":
    main()
