"""What a plan with no flag saves on AWS, for programs of several kinds and sizes."""

from collections.abc import Iterator
from typing import Any

import cumulon as cm
from cumulon.algorithms import kmeans, nearest_neighbors, pagerank, pca
from cumulon.reports.charts.plots import cost_distribution
from experiments._support.common import experiment
from experiments._support.plotting import save_plot
from tests.support.paper import rsvd_chain


def programs() -> Iterator[tuple[str, cm.Program]]:
    yield "RSVD-1", rsvd_chain()

    A, G = cm.placeholder((200_000, 200_000)), cm.random.normal(size=(32_768, 200_000), seed=0)
    yield "RSVD-1, larger", cm.Program(Y=G @ cm.linalg.matrix_power(A @ A.T, 5) @ A)

    X = cm.placeholder((10_000_000, 768), dtype="float32")
    yield "nearest neighbours", cm.Program(found=nearest_neighbors(X, 10).indices)

    X = cm.placeholder((50_000_000, 768), dtype="float32")
    yield "PCA", cm.Program(components=pca(X, 16, random_state=0).components)
    yield "k-means", cm.Program(labels=kmeans(X, 1000, random_state=0, expected_iter=20).labels)

    K, y = cm.placeholder((200_000, 200_000)), cm.placeholder(200_000)
    yield "positive definite solve", cm.Program(x=cm.linalg.solve(K, y, assume_a="pos"))

    links = cm.placeholder((100_000_000, 100_000_000), density=1e-7)
    yield "PageRank", cm.Program(scores=pagerank(links).scores)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan each program with the defaults of `cumulon plan`, and draw what the first may cost."""
    figures: dict[str, Any] = {"kind": "simulated"}
    for name, program in programs():
        advice = cm.optimize(program, simulations=200) if quick else cm.optimize(program)
        figures[name] = {
            "baseline_cost": round(advice.baseline.cost, 4),
            "expected_cost": round(advice.expected_cost, 4),
            "saving": round(advice.saving, 3),
            "spot_nodes": f"{advice.transient} {advice.transient_machine}",
            "baseline_minutes": round(60 * advice.baseline.hours),
            "expected_minutes": round(60 * advice.expected_hours),
        }
        if name == "RSVD-1":
            picture = cost_distribution(advice)
            picture.set_size_inches(8, 3)
            save_plot(picture, "aws_saving", quick)
        if quick:
            break
    return figures


if __name__ == "__main__":
    main()
