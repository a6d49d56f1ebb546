"""Hourglass's Figures 6 and 8: how soon a graph in parts loads, and how many edges they cut."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import cumulon as cm
from cumulon.algorithms._partition.edges import Edges
from cumulon.algorithms._partition.methods import by_fennel, by_metis
from cumulon.reports.charts.figures import BLUE, INK, ORANGE
from cumulon.tiles.parts import group_parts
from experiments._support.common import SHARED_DATA, experiment
from experiments._support.peer_traffic import counting_peer_bytes
from experiments._support.plotting import panels, save_plot
from experiments.graph_speed import rmat
from tests.support.meshes import shuffled_mesh

PARTS = 64
NODE_COUNTS = tuple(range(2, 33))
SHARED_GRAPHS = ("Wiki-Vote.txt", "bcspwr10.mtx", "bcsstk13.mtx", "cryg2500.mtx")
PARTITIONERS = {"METIS": by_metis, "FENNEL": by_fennel}
PUBLISHED_GRAPHS = ("Orkut", "Human-Gene", "Wiki", "Hollywood", "Twitter")
PUBLISHED_POINTS = {
    "METIS": (1.68, 2.16, 2.94, 4.43, 4.97),
    "FENNEL": (4.65, 4.18, 5.7, 7.66, 6.02),
}
PUBLISHED_LOADS = ("Orkut", "RMAT-24", "RMAT-25", "RMAT-26", "Twitter")
PUBLISHED_SPEEDUPS = {
    "stream": (11.34, 10.5, 22.2, 19.7, 79.6),
    "hash": (4.98, 3.39, 15.5, 21.1, 64.8),
}
Figures = dict[str, Any]


def graphs(quick: bool) -> dict[str, Any]:
    found = {"mesh": shuffled_mesh(16 if quick else 256), "R-MAT": rmat(8 if quick else 15)}
    for path in () if quick else (SHARED_DATA / "matrices" / name for name in SHARED_GRAPHS):
        if path.exists():
            options: Figures = {"format": "edges", "relabel": True} if path.suffix == ".txt" else {}
            found[path.stem] = cm.load(path, **options).compute()
    return found


def cut_percents(graph: Any, partitioner: Callable[..., Any], counts: tuple[int, ...]) -> Figures:
    """For each node count: with grouped parts, and with a partition made for that count."""
    edges, (rows, columns) = Edges(cm.asarray(graph)), graph.tocoo().coords
    rows, columns = rows[rows != columns], columns[rows != columns]
    part_of, entries = partitioner(edges, PARTS), np.zeros((PARTS, PARTS))
    np.add.at(entries, (part_of[rows], part_of[columns]), 1)

    def cut(node_of: Any) -> float:
        return round(100 * float(np.mean(node_of[rows] != node_of[columns])), 2)

    return {
        "grouped": [cut(group_parts(entries, [1] * count)[part_of]) for count in counts],
        "afresh": [cut(partitioner(edges, count, by_halves=False)) for count in counts],
    }


def figure_8(quick: bool) -> Figures:
    counts, named, found = (2,) if quick else NODE_COUNTS, graphs(quick), {}
    figure, grid = panels(2, len(named), sharex=True, sharey=True)
    places = iter(grid)
    for method, partitioner in PARTITIONERS.items():
        for name, graph in named.items():
            cuts, axes = cut_percents(graph, partitioner, counts), next(places)
            more = np.subtract(cuts["grouped"], cuts["afresh"])
            found[f"{method}, {name}"] = {
                "mean": round(float(more.mean()), 1),
                "most": round(float(more.max()), 1),
            }
            axes.plot(counts, [100 - 100 / n for n in counts], ":", color=INK, label="Random")
            axes.plot(counts, cuts["afresh"], color=ORANGE, label="Partitioned afresh")
            axes.plot(counts, cuts["grouped"], color=BLUE, label=f"{PARTS} parts, grouped")
            axes.set_title(f"{name}\n{more.mean():+.1f} points".replace("-0.0", "+0.0"), fontsize=9)
            axes.set_xscale("log")
            axes.set_xticks([2, 8, 32], ["2", "8", "32"])
            axes.minorticks_off()
        published = dict(zip(PUBLISHED_GRAPHS, PUBLISHED_POINTS[method], strict=True))
        found[f"{method}, published means"] = published
    for axes, (method, points) in zip(grid[:: len(named)], PUBLISHED_POINTS.items(), strict=True):
        axes.set_ylabel(
            f"{method}: edges cut, %\npublished: +{min(points):.1f} to +{max(points):.1f}"
        )
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("Nodes (measured)", fontsize=10)
    save_plot(figure, "hourglass_8", quick)
    return found


def write_edges(graph: Any, path: Path) -> Path:
    """In no order, as a crawl gives them."""
    found, order = graph.tocoo(), np.random.default_rng(0).permutation(graph.nnz)
    table = pa.table({"from": found.row[order], "to": found.col[order]})
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    pyarrow.csv.write_csv(table, path, options)
    return path


def seconds_of(work: Callable[[], object], repeats: int = 3) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(float(np.median(times)), 3)


def first_step(graph: Callable[[], cm.Matrix], cluster: cm.LocalCluster) -> None:
    """Open the graph, load it onto the nodes, and follow each edge once."""
    G = graph()
    cm.run(cm.Program(total=(cm.ones(len(G)) @ G).sum()), cluster, store="bucket")


def _through_driver(path: Path) -> cm.Matrix:
    G = cm.load(path)
    source = getattr(G.node.op, "source", None)
    return cm.asarray(source.in_memory().array) if source and not source.on_driver else G


def load_seconds(scale: int, cluster: cm.LocalCluster, repeats: int = 3) -> dict[str, float]:
    with TemporaryDirectory() as name:
        edges, parts = write_edges(rmat(scale), Path(name, "G.edges")), Path(name, "G.parts")
        cm.algorithms.partition(cm.load(edges), 8, "hash", path=parts)
        loaders = {
            "stream": partial(_through_driver, edges),
            "hash": partial(cm.load, edges),
            "micro": partial(cm.load, parts),
        }
        return {k: seconds_of(partial(first_step, v, cluster), repeats) for k, v in loaders.items()}


def figure_6(seconds: dict[int, dict[str, float]], quick: bool) -> Figures:
    figure, (times, ours, theirs) = panels(1, 3)
    places, colours = np.arange(len(seconds)), {"stream": INK, "hash": ORANGE, "micro": BLUE}
    speedups = {k: [s[k] / s["micro"] for s in seconds.values()] for k in PUBLISHED_SPEEDUPS}
    for at, (loader, colour) in enumerate(colours.items()):
        heights = [each[loader] for each in seconds.values()]
        times.bar(places + (at - 1) / 4, heights, 1 / 4, color=colour, label=f"{loader} loader")
        for axes, ratios in ((ours, speedups), (theirs, PUBLISHED_SPEEDUPS)):
            if own := ratios.get(loader):
                axes.bar(np.arange(len(own)) + (at - 0.5) / 3, own, 1 / 3, color=colour)
    for axes in (times, ours):
        axes.set_xticks(places, [f"RMAT-{scale}" for scale in seconds], rotation=45, fontsize=8)
    theirs.set_xticks(range(len(PUBLISHED_LOADS)), PUBLISHED_LOADS, rotation=45, fontsize=8)
    times.set(ylabel="Seconds", title="Measured")
    for axes, title in ((ours, "Measured"), (theirs, "Published")):
        axes.set(yscale="log", ylim=(1, 100), ylabel="Times the micro loader's", title=title)
    times.legend(frameon=False, fontsize=8)
    save_plot(figure, "hourglass_6", quick)
    return {f"RMAT-{scale}": each for scale, each in seconds.items()}


def resuming(side: int, repeats: int = 3) -> Figures:
    """The parts were made for no particular cluster, and this one has two nodes."""
    with TemporaryDirectory() as name, cm.LocalCluster(0, 2) as cluster:
        edges = write_edges(mesh := shuffled_mesh(side), Path(name, "G.edges"))

        def in_parts(count: int, method: str, file: str) -> cm.Matrix:
            (path := Path(name, file)).unlink(missing_ok=True)
            return cm.algorithms.partition(cm.load(edges), count, method, path=path)

        found: Figures = {"edges": mesh.nnz}
        for method in ("hash", "fennel", "metis"):
            found[f"{method}_seconds"] = seconds_of(partial(in_parts, PARTS, method, "G.parts"), 1)
        stored, afresh = partial(cm.load, Path(name, "G.parts")), partial(in_parts, 2, "metis", "2")
        first_step(stored, cluster)
        for way, graph in {"resumed": stored, "again": afresh}.items():
            found[f"{way}_seconds"] = seconds_of(partial(first_step, graph, cluster), repeats)
    return found | {"ratio": round(found["again_seconds"] / found["resumed_seconds"], 1)}


def iteration(G: cm.Matrix, cluster: cm.LocalCluster, more: int = 20) -> Figures:
    """Of PageRank: the difference between a short and a longer run."""
    runs = []
    for count in (2, 2, 2 + more):
        scores = cm.algorithms.pagerank(G, max_iter=count, tol=1e-300).scores
        with counting_peer_bytes(cluster) as moved:
            seconds = seconds_of(partial(cm.run, cm.Program(x=scores), cluster, store="bucket"), 1)
        runs.append((moved[0], seconds))
    nbytes, seconds = (np.subtract(runs[2], runs[1]) / more).tolist()
    return {"mb": round(nbytes / 1e6, 2), "seconds": round(seconds, 3)}


def traffic(graph: Any, counts: tuple[int, ...], parts: int = PARTS) -> Figures:
    found = {}
    with TemporaryDirectory() as name:
        stored = cm.algorithms.partition(graph, parts, path=Path(name, "G.parts"))
        for count in counts:
            with cm.LocalCluster(0, count) as cluster:
                plain, parted = (iteration(G, cluster) for G in (cm.asarray(graph), stored))
            found[f"{count} nodes"] = {"as given": plain, "in parts": parted}
    return found


@experiment
def main(quick: bool) -> Figures:
    """Figure 8: the points more of the edges that 64 grouped parts cut than a fresh partition.
    Figure 6: the seconds from opening a graph to the end of one product with it, on two nodes.
    Then the same for a mesh that is in parts already, against partitioning it again. Last, the
    bytes of tiles between nodes in an iteration of PageRank, and its seconds.
    """
    warnings.filterwarnings("ignore", ".*(repeated edge|have gaps|did not converge)")
    with cm.LocalCluster(0, 2) as cluster:
        repeats, scales = (1, (8,)) if quick else (3, (17, 18, 19, 20))
        loads = {scale: load_seconds(scale, cluster, repeats) for scale in scales}
    cuts = figure_8(quick)
    side, counts = (16, (2,)) if quick else (1024, (2, 4, 8))
    return {
        "kind": "measured",
        "more points cut": cuts,
        "seconds to load": figure_6(loads, quick),
        "resuming": resuming(side, repeats),
        "an iteration": traffic(shuffled_mesh(side), counts, 4 if quick else PARTS),
    }


if __name__ == "__main__":
    main()
