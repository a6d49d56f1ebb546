"""PageRank, written out to show a loop that stops when it has converged.

The file has a row (from, to) for each link. `cm.algorithms.pagerank` has more options.
Pages come in the order of their sorted ids, which is that of `links.row_labels`.

    cumulon run examples/pagerank.py --set path=links.txt --transient 2 --out ranks
"""

import cumulon as cm


def program(path: str, damping: float = 0.85, tolerance: float = 1e-8) -> cm.Program:
    links = cm.load(path, "edges", relabel=True)
    pages, out_degree = links.shape[0], links.sum(axis=1)

    def step(rank: cm.Matrix) -> cm.Matrix:
        followed = (rank / cm.where(out_degree > 0, out_degree, 1)) @ links
        # What a page without links holds is shared by all.
        stranded = (rank * (out_degree == 0)).sum()
        return damping * followed + (damping * stranded + 1 - damping) / pages

    rank, iterations, _ = cm.iterate(
        step,
        cm.full(pages, 1 / pages),
        max_iter=200,
        until=lambda old, new: abs(new - old).sum() < tolerance,
        expected_iter=50,
    )
    return cm.Program(rank=rank, iterations=iterations)
