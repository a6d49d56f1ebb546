"""A program's JSON graph: it runs to the same bits, and a malformed one is refused."""

import copy
import json
import random

import numpy as np
import pytest
from scipy.sparse import random_array

import cumulon as cm
from cumulon.language.graph_json import MAX_OPERATIONS, from_graph, to_graph
from tests.support.helpers import FIXTURES, same_bits
from tests.support.marks import seeds
from tests.unit.algorithms.calls import CALLS, VARIANTS
from tests.unit.language.programs import Programs, dense

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def load(loading):
    return cm.load(loading.path, loading.format, **loading.options)


def graph_of(program):
    return json.loads(json.dumps(to_graph(program), allow_nan=False))


@pytest.mark.parametrize("seed", seeds(60, quick=12))
def test_a_random_program_comes_back_with_the_same_bits(seed):
    program, _ = Programs(np.random.default_rng(seed), finite=seed % 2).program(10)
    sent, kept = cm.run(from_graph(graph_of(program), load)), cm.run(program)
    assert all(same_bits(*(np.asarray(dense(run[name])) for run in (sent, kept))) for name in kept)


@pytest.mark.parametrize("name", CALLS | VARIANTS)
def test_every_algorithm_comes_back_as_the_same_program(name):
    X = cm.asarray(random_array((9, 9), density=0.5, rng=np.random.default_rng(0), format="csr"))
    result = (CALLS | VARIANTS)[name](X, cm.asarray(np.arange(9) % 2))
    program = cm.Program(**{f"m{n}": m for n, m in enumerate(result) if isinstance(m, cm.Matrix)})
    assert graph_of(from_graph(graph := graph_of(program), load))["nodes"] == graph["nodes"]


def every_kind():
    A = cm.asarray(np.arange(9.0).reshape(3, 3) + 9 * np.eye(3))
    x = cm.iterate(lambda v: v / 2, cm.arange(3.0), 9, until=lambda _, new: new.max() < 0.3).state
    solved = cm.linalg.lstsq(cm.linalg.matrix_power(A, 2)[[2, 0, 1]], x)[0]
    return cm.Program(y=cm.concat([solved, cm.where(x > 0.2, np.nan, x.astype("float32"))]))


def test_version_1_still_runs():
    stored = json.loads((FIXTURES / "graph-v1.json").read_text())
    np.testing.assert_array_equal(cm.run(from_graph(stored, load))["y"], cm.run(every_kind())["y"])


def test_version_2_still_runs():
    stored = json.loads((FIXTURES / "graph-v2.json").read_text())
    result = cm.run(from_graph(stored, load))
    # A walk of 100 normal steps, and lstsq(diag([1e-20, 1]), [1, 1]).
    assert 9 < result["walk"].std() < 11
    np.testing.assert_allclose(result["x"], [1e20, 1])


def test_a_loaded_matrix_travels_as_its_path_and_credentials_never_do(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b,c\n1,2,3\n")
    graph = graph_of(cm.Program(Y=cm.load(path, columns=slice(1, None))))
    path.write_text("a,b,c\n4,5,6\n")
    assert cm.run(from_graph(graph, load))["Y"].tolist() == [[5, 6]]
    path.write_text("a,b,c\n4,5,6\n7,8,9\n")
    with pytest.raises(ValueError, match="no longer has the shape"):
        from_graph(graph, load)
    for matrix, message in [
        (cm.load(f"file://{path}", storage_options={"auto_mkdir": "secret"}), "credentials never"),
        (cm.placeholder((2, 2)), "cannot be sent"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_graph(cm.Program(Y=matrix))


@pytest.mark.parametrize(
    "values",
    [
        {"name": "load", "constants": [None]},
        {"name": "fromfile", "constants": [None, "/etc/hostname"]},
        {"name": "add", "constants": [None, "text"]},
        {"name": "exp", "constants": [None, 1]},
    ],
)
def test_only_numpys_element_wise_functions_can_be_named(values):
    graph = graph_of(cm.Program(Y=cm.exp(cm.ones(2))))
    graph["nodes"][-1]["values"] = values
    with pytest.raises(ValueError, match="malformed at node 1"):
        from_graph(graph, load)


def test_a_sparse_array_that_points_outside_itself_and_too_long_a_graph_are_refused():
    graph = graph_of(cm.Program(Y=random_array((9, 9), density=0.5, rng=np.random.default_rng(0))))
    graph["nodes"][0]["values"]["array"]["csr"][0][1] = graph["nodes"][0]["shape"][1] = 2
    with pytest.raises(ValueError, match="malformed at node 0"):
        from_graph(graph, load)
    with pytest.raises(cm.CumulonError, match="the limit is"):
        from_graph(graph | {"nodes": graph["nodes"] * (MAX_OPERATIONS + 1)}, load)


def test_any_damage_to_a_graph_gives_a_program_or_a_clear_error():
    rng, whole, refused = random.Random(0), graph_of(every_kind()), 0
    junk = [None, -1, 0, 1, 2, 10**30, 0.5, "", "x", [], {}, [1], [[1, 2]], {"range": [0, 99, 1]}]
    for _ in range(1500):
        place = graph = copy.deepcopy(whole)
        while True:
            key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (isinstance(place[key], dict | list) and place[key] and rng.random() < 0.9):
                break
            place = place[key]
        place[key] = rng.choice(junk)
        try:
            from_graph(graph, load)
        except cm.CumulonError:
            refused += 1
    assert refused > 1000


def test_a_loop_itself_is_no_output():
    graph = graph_of(cm.Program(x=cm.iterate(lambda x: x + 1, cm.zeros(2), 3).state))
    loop = [node["op"] for node in graph["nodes"]].index("Loop")
    with pytest.raises(ValueError, match="fits no node"):
        from_graph(graph | {"outputs": {"x": {"node": loop, "shape": [1, 1]}}}, load)
