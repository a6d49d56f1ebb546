"""`cm.compute` and `cm.Program` take whole results."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import cumulon as cm
from cumulon.api import compute
from tests.unit.algorithms.calls import CALLS

A = np.array([[2.0, 1], [1, 3]])


class Fit(NamedTuple):
    value: object
    extra: object


def test_a_result_comes_back_in_its_own_type():
    found = cm.compute(cm.linalg.eigh(A))
    assert type(found) is type(cm.linalg.eigh(A))
    np.testing.assert_allclose(found.eigenvalues, np.linalg.eigvalsh(A))


def test_nested_results_share_one_run_and_keep_their_other_fields(monkeypatch):
    runs, run = [], compute.run
    monkeypatch.setattr(compute, "run", lambda *args, **how: runs.append(1) or run(*args, **how))
    x, names = cm.asarray(pd.Series({"a": 1, "b": 2})), np.array(["p", "q"])
    loop = cm.iterate(lambda state: Fit(state.value * 2, state.extra + 1), Fit(x, 0), 3)
    fit = Fit({"loop": loop, "best": [cm.ids_at(x, x.argmax())]}, (names, None, "text"))
    found, plain = cm.compute(fit, x)
    state, n_iter, _ = found.value["loop"]
    assert (state.value.tolist(), state.extra, n_iter, plain.tolist()) == ([8, 16], 3, 3, [1, 2])
    assert (found.value["best"], found.extra[1:], runs) == (["b"], (None, "text"), [1])
    assert found.extra[0] is names


def test_what_is_no_result_is_an_array_as_before():
    x = cm.arange(2)
    assert cm.compute() == ()
    for given in (x, [0, 1], (0, 1), np.arange(2)):
        (found,) = cm.compute(given)
        assert found.tolist() == [0, 1]
    assert cm.compute((x, x + 1))[1].tolist() == [1, 2]
    assert cm.compute(Fit(1, "a")) == Fit(1, "a")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CALLS)
def test_the_result_of_each_algorithm_makes_a_program(name):
    X = cm.asarray(np.random.default_rng(0).random((9, 9)))
    fit = CALLS[name](X, cm.asarray(np.arange(9) % 2))
    assert list(cm.Program(**fit._asdict()).outputs) == list(fit._fields)


def test_a_field_of_text_is_an_output_too():
    result = cm.run(cm.Program(**Fit(cm.ones(2), np.array(["p", "q"]))._asdict()))
    assert result["extra"].tolist() == ["p", "q"]
