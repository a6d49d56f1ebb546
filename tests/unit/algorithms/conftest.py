import pytest

import cumulon as cm
from cumulon.runtime import execute, preparation
from tests.support.marks import slow
from tests.unit.algorithms.support import treat_as_wide


@pytest.fixture(autouse=True)
def whole_tiles(request, monkeypatch):
    """Small runs skip choosing a layout and predicting its times. Real data keeps both."""

    def choose_layout(template, machine, size, plan, tile, policy):
        return preparation.choose_layout(template, machine, size, plan, tile or 2**21, policy)

    if "shared" not in request.fixturenames:
        monkeypatch.setattr(execute, "choose_layout", choose_layout)
        monkeypatch.setattr(execute, "predicted_and_actual", lambda *_: {"job_times": []})


@pytest.fixture(params=["narrow", slow("wide")])
def any_width(request, monkeypatch):
    """Small data then also takes the way of data that is too wide for row passes."""
    if request.param == "wide":
        treat_as_wide(monkeypatch)


@pytest.fixture
def wine(shared):
    """Features of very different scales, and the quality."""
    table = cm.load(shared / "matrices" / "winequality-white.csv")
    return table[:, :-1], table[:, -1]


@pytest.fixture
def mushrooms(shared):
    table = cm.load(shared / "matrices" / "agaricus.txt.train", "svmlight")
    return table[:, 1:], table[:, 0]


@pytest.fixture
def reuters(shared):
    """Sparse, wide and of integers."""
    return cm.load(shared / "matrices" / "reuters.mtx")
