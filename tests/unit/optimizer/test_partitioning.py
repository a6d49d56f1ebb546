"""What a plan says about partitioning its graph."""

import pytest

import cumulon as cm
from tests.support.marks import slow
from tests.support.meshes import shuffled_mesh


def advice_on(G, iterations=500):
    x = cm.iterate(lambda x: x @ G, cm.ones(len(G)), iterations)[0]
    options = {"machine": "m5.xlarge", "primary": 4, "store": "nodes", "simulations": 100}
    warnings = cm.optimize(cm.Program(x=x), **options).warnings
    return " ".join(each for each in warnings if "graph" in each)


@pytest.mark.parametrize(
    ("vertices", "iterations", "expected"),
    [slow(10**8, 5000, "in the first run"), (10**8, 20, "after about"), slow(10**5, 5000, None)],
)
def test_it_pays_for_a_large_graph_and_many_iterations(vertices, iterations, expected):
    said = advice_on(cm.placeholder((vertices, vertices), density=8 / vertices), iterations)
    assert f"pays for itself {expected}" in said if expected else not said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_parts", "method", "expected"),
    [
        (64, "metis", "% of the others' values"),
        (64, "hash", "no traffic"),
        (2, "metis", "get none"),
    ],
)
def test_it_says_what_the_parts_of_a_graph_save(n_parts, method, expected):
    assert expected in advice_on(cm.algorithms.partition(shuffled_mesh(64), n_parts, method))
