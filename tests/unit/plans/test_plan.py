import json

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.commands.demo import rsvd_1
from tests.support.helpers import FIXTURES, assert_close
from tests.support.simulated import SimulatedCluster

FIXTURE = FIXTURES / "plan-v1.json"
G, A = np.ones((2, 30)), np.random.default_rng(0).normal(size=(30, 20))


def test_a_version_1_plan_made_on_placeholders_runs_on_data(tmp_path):
    np.save(tmp_path / "today.npy", A)
    program = rsvd_1(cm.asarray(G), cm.load(tmp_path / "today.npy"))
    result = cm.run(program, SimulatedCluster(1, 2), plan=FIXTURE)
    assert_close(result["Y"], G @ np.linalg.matrix_power(A @ A.T, 5) @ A)
    assert result.stats["syncs"] == [3, 7]


def test_a_plan_outlives_other_constants_seeds_and_numpy_numbers(tmp_path):
    def program(scale, seed):
        return cm.Program(Y=cm.random.normal(size=(4, 30), seed=seed) @ A * scale)

    options = {"machine": "c1.medium", "market": "ec2-2014", "max_transient": 1}
    advice = cm.optimize(program(0.5, 1), primary=np.int64(1), **options)
    advice.plan.save(tmp_path / "plan.json")
    assert json.loads(json.dumps(advice.to_dict()))["baseline"]["primary"] == 1
    changed = program(1 / np.sqrt(30), 2)
    assert_close(cm.run(changed, plan=tmp_path / "plan.json")["Y"], cm.run(changed)["Y"])


def test_a_plan_is_saved_as_it_was_read(tmp_path):
    cm.Plan.load(newest := FIXTURES / "plan-v2.json").save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == newest.read_text()


def test_a_version_1_plan_keeps_every_key(tmp_path):
    cm.Plan.load(FIXTURE).save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert saved.items() >= (json.loads(FIXTURE.read_text()) | {"version": 2}).items()
    assert cm.Plan.load(FIXTURE).store == "nodes"


@pytest.mark.parametrize(
    "program",
    [
        rsvd_1(cm.asarray(G), cm.asarray(A[:, :19])),
        rsvd_1(cm.asarray(G), cm.asarray(A, np.float32)),
        rsvd_1(cm.asarray(G) + 1, cm.asarray(A)),
        cm.Program(Y=cm.asarray(G) @ A),
    ],
)
def test_a_plan_refuses_other_shapes_dtypes_or_operations(program):
    with pytest.raises(ValueError, match="made for another program"):
        cm.run(program, plan=FIXTURE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a cumulon plan"),
        ({"version": 3}, "format version 3"),
        ({"primary": "3"}, r"damaged.*primary"),
        ({"primary": 0}, "damaged: primary must be at least 1"),
        ({"primary": 0, "transient": 0, "store": "bucket"}, "transient must be at least 1"),
        ({"store": "tape"}, "damaged: unknown store"),
        ({"syncs": [12]}, "damaged.*syncs must be at most 11"),
        ({"splits": [[1, 1, 1]] * 10}, "damaged"),
        ({"splits": [[1, 1, 0]] * 11}, "damaged"),
        ({"splits": [[9, 1, 1]] * 11}, "damaged: job 1"),
        ({"cuts": {"2": [0, 2]}}, "damaged"),
        ({"cuts": {"2": [0, 2], "20": [0, 20], "30": [0, 20, 10, 30]}}, "damaged.*length 30"),
    ],
)
def test_a_damaged_plan_is_refused_with_its_cause(change, message, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(cm.CumulonError, match=message):
        cm.run(rsvd_1(cm.asarray(G), cm.asarray(A)), plan=tmp_path / "plan.json")
