"""Every function under NumPy's name, against NumPy itself."""

import json
import pkgutil
import warnings
from importlib import import_module

import numpy as np
import pytest
from scipy.sparse import issparse

import cumulon as cm
from cumulon.language.graph_json import from_graph, to_graph
from tests.support.simulator import Fault, Simulator
from tests.unit.language import numpy_cases
from tests.unit.language.numpy_cases import Draw, as_placeholder, as_sparse

CASES = {
    name: case
    for module in pkgutil.iter_modules(numpy_cases.__path__)
    for name, case in import_module(f"{numpy_cases.__name__}.{module.name}").CASES.items()
}
MAKE_A_MATRIX = {"arange", "asarray", "eye", "full", "load", "ones", "zeros"}
NEED_VALUES = {"argwhere", "flatnonzero", "nonzero"}


def results_of(case, seed, wrap):
    with warnings.catch_warnings(action="ignore"):
        results = case(Draw(seed, wrap))
    results = results if isinstance(results, tuple | list) else [results]
    return {f"Y{number}": result for number, result in enumerate(results)}


def program_of(case, seed, wrap):
    results = results_of(case, seed, wrap)
    assert all(isinstance(result, cm.Matrix) for result in results.values())
    return cm.Program(**results)


@pytest.mark.parametrize("turn", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize("wrap", [cm.asarray, as_sparse], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", CASES)
def test_a_function_gives_numpys_result_at_ragged_tiles_through_a_hit(name, wrap, turn, long_jobs):
    seed = [*name.encode(), turn, wrap is as_sparse]
    program, expected = program_of(CASES[name], seed, wrap), results_of(CASES[name], seed, np.array)
    cluster = Simulator(1, 2, seed=turn, faults={1 + 2 * turn: [Fault("kill", "t0")]})
    result = cm.run(program, cluster, tile=3)
    assert turn or result.stats["hits"] == 1
    for key, wanted in expected.items():
        wanted, found = np.asarray(wanted), result[key]
        found = found.toarray() if issparse(found) else found
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        tolerance = 1e-5 if wanted.dtype == np.float32 else 1e-9
        np.testing.assert_allclose(found, wanted, tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_function_builds_on_a_placeholder_and_travels_as_a_graph(name):
    planned, program = (program_of(CASES[name], 0, wrap) for wrap in (as_placeholder, cm.asarray))
    sent = from_graph(json.loads(json.dumps(to_graph(program))), None)
    assert planned.template.fingerprint == sent.template.fingerprint


def test_every_function_with_a_name_of_numpys_has_a_case():
    ours = {n for n in cm.__all__ if isinstance(getattr(np, n, None), type(np.sum))}
    ours |= {f"linalg.{name}" for name in cm.linalg.__all__ if hasattr(np.linalg, name)}
    assert ours - MAKE_A_MATRIX - NEED_VALUES <= {name.split()[0] for name in CASES}
