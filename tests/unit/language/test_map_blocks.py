import json
import os
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.sparse import csr_array, issparse

import cumulon as cm
from cumulon.language.graph_functions import by_checksum, functions_in
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.language.user_code import trial
from cumulon.optimizer.catalog.presets import find_machine
from cumulon.plans.operators.user_function import Timing
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from tests.support.helpers import assert_close, same_bits
from tests.support.simulated import SimulatedCluster

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 5)) * (RNG.random((23, 5)) < 0.3)
y = RNG.integers(5, size=23)


LOCK = threading.Lock()


def locked_double(rows):
    with LOCK:
        return 2 * rows


def scribble(rows):
    rows *= 2
    return rows


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (lambda rows: stats.rankdata(rows, axis=1), [X]),
        (lambda rows, at: rows[np.arange(len(at)), at], [X, y]),
        (lambda values: np.eye(7, dtype=bool)[values], [y]),
        (lambda rows: [row.max() for row in rows], [X.astype(np.float32)]),
        (lambda rows: np.diff(rows.indptr) * isinstance(rows, csr_array), [csr_array(X)]),
        (lambda rows, more: rows.multiply(more).tocsr()[:, :4], [csr_array(X), X]),
        (lambda rows: rows.sum(axis=1), [X[:0]]),
        (lambda rows: rows.sum(axis=1), [X[:, :0]]),
    ],
)
def test_a_function_gives_what_it_does_on_the_whole_and_the_same_bits_through_a_hit(
    function, operands
):
    expected = function(*operands)
    program = cm.Program(Y=cm.map_blocks(function, *(1 * cm.asarray(each) for each in operands)))
    calm, hit = (cm.run(program, SimulatedCluster(1, 2), tile=3, hit_at=at) for at in (None, 0.5))
    calm, hit, expected = (
        each.toarray() if issparse(each) else each for each in (calm["Y"], hit["Y"], expected)
    )
    assert_close(calm, expected)
    assert same_bits(calm, hit)


def test_the_function_cannot_change_a_stored_tile_or_see_later_changes():
    A, S, factor = cm.asarray(X) + 1, cm.asarray(csr_array(X)), np.ones(5)
    scaled = cm.map_blocks(lambda rows: rows * factor, A)
    factor[:] = 0
    results = cm.compute(cm.map_blocks(scribble, A), cm.map_blocks(scribble, S), scaled, A, S)
    for found, expected in zip(results, [2 * X + 2, 2 * X, X + 1, X + 1, X], strict=True):
        assert_close(found.toarray() if issparse(found) else found, expected)
    assert issparse(results[1])


def test_row_ids_are_matched_and_kept():
    table = pd.DataFrame(X[:3], index=list("abc"))
    result = cm.map_blocks(
        lambda rows, add: rows[:, 0] + add, table, pd.Series({"c": 3, "a": 1, "b": 2})
    )
    assert result.row_labels.tolist() == list("abc")
    assert_close(result.compute(), X[:3, 0] + [1, 2, 3])


def test_it_works_on_the_batches_of_a_loop_and_on_a_file(tmp_path):
    np.save(tmp_path / "X.npy", X)
    A = cm.map_blocks(np.fliplr, cm.load(tmp_path / "X.npy"), columns=5, dtype=np.float32)

    def step(total, i):
        return total + cm.map_blocks(lambda rows: np.ptp(rows, axis=1), cm.batch(A, i, 4))

    total = cm.iterate(step, cm.zeros(4), 5, counter=True).state.compute(tile=3)
    np.testing.assert_allclose(total, np.ptp(X[:20], axis=1).reshape(5, 4).sum(axis=0), 1e-6)


@pytest.mark.parametrize(
    ("late", "error", "message"),
    [
        (lambda rows: rows[1:], ValueError, r"shape \(2, 1\) for 3 rows"),
        (lambda rows: rows.repeat(2, axis=1), ValueError, r"\(3, 2\) for 3 rows, and not \(3, 1\)"),
        (lambda rows: rows / 2, TypeError, "float64, and not int8"),
        (lambda rows: rows * 100, OverflowError, "int8 cannot hold"),
        (lambda rows: None, ValueError, r"shape \(\)"),
        (lambda rows: {}["key"], RuntimeError, r"failed on line \d+, in <lambda>: KeyError"),
        (lambda rows: rows[99], IndexError, "out of bounds"),
        (lambda rows: sys.exit(3), RuntimeError, "SystemExit"),
    ],
)
def test_a_fault_in_one_band_fails_the_run_once_with_the_users_line(late, error, message, tmp_path):
    def function(rows):
        if 7 not in rows:
            return rows
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        return late(rows)

    result = cm.map_blocks(function, cm.arange(12)[:, None], dtype=np.int8)
    with pytest.raises(error, match=rf"test_map_blocks.py:\d+: the function.*{message}") as caught:
        cm.run(cm.Program(Y=result), SimulatedCluster(1, 2), tile=3)
    assert isinstance(caught.value, cm.CumulonError)
    assert (tmp_path / "calls").read_text() == "x"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: cm.map_blocks(np.sum), TypeError, "at least one matrix"),
        (lambda: cm.map_blocks(X, np.sum), TypeError, "takes a function"),
        (lambda: cm.map_blocks(np.add, X, y[1:]), ValueError, "equally many rows"),
        (lambda: cm.map_blocks(np.abs, 1), ValueError, "equally many rows"),
        (lambda: cm.map_blocks(np.abs, X, columns=4), ValueError, r"not \(8, 4\)"),
        (lambda: cm.map_blocks(lambda a: a @ a.T, X), ValueError, r"not \(23, 8\)"),
        (lambda: cm.map_blocks(np.sum, X), ValueError, r"shape \(\)"),
        (lambda: cm.map_blocks(np.fft.fft, X), TypeError, "complex"),
        (lambda: cm.map_blocks(cm.ones(5).dot, X), TypeError, "lazy matrix"),
        (lambda: cm.map_blocks(threading.Lock().acquire, X), TypeError, "cannot be sent"),
    ],
)
def test_a_mistake_that_the_trial_shows_fails_on_its_line(make, error, message):
    with pytest.raises(error, match=f"test_map_blocks.py.*{message}"):
        make()


def test_a_function_that_fails_on_made_up_rows_runs_if_its_result_is_described():
    def names(codes):
        return [{10: 1.5, 11: 2.5}[code] for code in codes]

    codes = cm.arange(2) + 10
    with pytest.raises(RuntimeError, match=r"KeyError.*give columns= and dtype="):
        cm.map_blocks(names, codes)
    with pytest.warns(RuntimeWarning, match="its price is a guess"):
        result = cm.map_blocks(names, codes, columns=1, dtype=float)
    assert result.compute().tolist() == [[1.5], [2.5]]


def test_the_timing_sets_the_price_but_not_the_jobs(monkeypatch):
    def planned(seconds, holds_lock=False):
        monkeypatch.setattr(trial.Trial, "timing", lambda *_: Timing(seconds, holds_lock))
        # Another constant each time, or the compiled program would be used again.
        A = cm.map_blocks(lambda rows: rows + seconds + holds_lock, cm.placeholder((10**7, 10)))
        template = cm.Program(Y=(A * A).sum(axis=0)).template
        timed = Splitter(template, machine).fastest(
            candidate_tilings(template, 8), ClusterSize(1, 0)
        )
        return (template.fingerprint, template.structure, template.flops), timed.seconds

    machine = find_machine("m7i.4xlarge")
    (jobs, quick), (same, slow), (_, locked) = planned(1e-4), planned(1e-3), planned(1e-3, True)
    assert jobs == same
    assert slow == pytest.approx(10 * quick, rel=0.05)
    assert slow == pytest.approx(10**7 * 1e-3 / machine.slots, rel=0.2)
    assert locked == pytest.approx(machine.slots * slow, rel=0.2)


def test_the_trial_measures_the_time_of_a_row():
    def slow(rows):
        time.sleep(0.001 * len(rows))
        return rows

    assert cm.map_blocks(slow, cm.placeholder((10**6, 3))).node.op.timing.row_seconds >= 0.001


def test_a_function_of_a_module_that_holds_a_lock_goes_by_its_name():
    assert_close(cm.map_blocks(locked_double, X).compute(), 2 * X)


def as_sent(program):
    functions = by_checksum(functions_in(matrix.node for matrix in program.outputs.values()))
    return json.loads(json.dumps(to_graph(program))), functions


def test_a_graph_names_its_functions_and_runs_only_with_them():
    sparse = cm.map_blocks(lambda rows, w: rows.multiply(w[:, None]), csr_array(X), X[:, 0])
    step = lambda x: cm.map_blocks(np.tanh, x)  # noqa: E731
    program = cm.Program(Y=sparse.sum(axis=0), z=cm.iterate(step, cm.asarray(X[:, 1]), 2).state)
    graph, functions = as_sent(program)
    found = cm.compute(*from_graph(graph, None, functions).outputs.values())
    assert_close(found[0], X[:, 0] @ X)
    assert_close(found[1], np.tanh(np.tanh(X[:, 1])))
    assert from_graph(graph, None, functions).template.flops == program.template.flops
    with pytest.raises(ValueError, match="its function was not sent"):
        from_graph(graph, None)


@pytest.mark.parametrize(
    "change",
    [
        {"pickled": "gARLAS4="},
        {"row_seconds": -1},
        {"operands": []},
        {"result": {"shape": [999], "dtype": "float64", "density": None}},
        {"result": {"shape": [], "dtype": "object", "density": None}},
    ],
)
def test_a_graph_that_misdescribes_its_function_is_refused(change):
    graph, functions = as_sent(cm.Program(Y=cm.map_blocks(np.abs, X)))
    graph["nodes"][-1]["values"] |= change
    with pytest.raises(ValueError, match="malformed at node 1"):
        from_graph(graph, None, functions)


SCRIPT = """
import dataclasses, numpy as np, cumulon as cm

WEIGHTS, KINDS = np.arange(3.0), {"a", "b", "c", "d"}

@dataclasses.dataclass
class Model:
    shift: float
    def predict(self, rows):
        return helper(rows) + self.shift

def helper(rows, again=True):
    return helper(rows, False) if again else rows @ WEIGHTS * ("a" in {"a", "x", "y"}) * len(KINDS)

model = Model(2.0)
recipe = cm.map_blocks(lambda rows: model.predict(rows), cm.ones((4, 3))).node.inputs[0].op.recipe()
"""


def recipe_of(text):
    exec(text, names := {"__name__": "__main__"})
    return names["recipe"]


@pytest.mark.parametrize(
    "change",
    [
        ("(2.0)", "(3.0)"),
        ("(3.0)", "(1.0, 4.0)"),
        ("+ self", "- self"),
        ("* len", "/ len"),
        ('"d"', '"e"'),
    ],
)
def test_a_resume_notices_other_code_and_other_values_but_not_other_lines(change):
    assert recipe_of(SCRIPT) == recipe_of("\n\n" + SCRIPT) != recipe_of(SCRIPT.replace(*change))


@pytest.mark.slow
def test_a_resume_knows_a_function_again_in_another_process():
    command = [sys.executable, "-c", SCRIPT + "print(recipe)"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert printed.strip() == recipe_of(SCRIPT)


@pytest.mark.parametrize("function", [np.cumsum, np.sort])
def test_a_function_that_mixes_rows_gets_a_warning(function):
    with pytest.warns(RuntimeWarning, match=r"test_map_blocks.py.*another result in another band"):
        cm.map_blocks(lambda rows: function(rows, axis=0), X)
    with warnings.catch_warnings(action="error"):
        assert_close(
            cm.map_blocks(lambda rows: function(rows, axis=1), X).compute(), function(X, 1)
        )
