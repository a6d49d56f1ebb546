import sys
from dataclasses import replace
from types import SimpleNamespace

import boto3
import numpy as np
import pytest
import s3fs
from moto.backends import list_of_moto_modules

import cumulon as cm
from cumulon.cli.program_file import load_program
from cumulon.cloud.aws.account.timing import FleetTiming
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.launch_spec import make_launch_spec
from cumulon.optimizer.catalog.presets import PRESETS
from cumulon.plans.plan import Forecast
from cumulon.runtime.backends.dask.session import DaskSession
from tests.integration.cloud.mock_aws import REGION, MockAws
from tests.support.helpers import hand_plan
from tests.support.settings import job_by_job, pass_to_every
from tests.support.simulated import jobs_in

PROGRAM = """
import cumulon as cm

def program(path: str = "X.npy", steps: int = 12):
    w = cm.random.normal(0, 0.5, (6, 6), seed=0)
    return cm.Program(Y=cm.iterate(lambda x: cm.tanh(x @ w), cm.load(path), steps).state)
"""
QUICK = FleetTiming(
    launch_pauses_seconds=(0, 0, 0), console_poll_seconds=0.1, ending_poll_seconds=0.01
)
_EXPECTED = []
"""The job's output, which is the same in every test."""
# moto would list its own folder for each request.
_MOTO_MODULES = list(list_of_moto_modules())


def launch_spec(settings, *arguments, **keywords):
    """Without the checks of the account."""
    spec = make_launch_spec(settings, *arguments, **keywords, findings=(findings := Findings()))
    findings.require_no_problem()
    return spec


def time_fleets(monkeypatch, **changes):
    pass_to_every(monkeypatch, Fleet, timing=replace(QUICK, **changes))


@pytest.fixture
def aws(tmp_path_factory, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("each mock instance needs a loopback address of its own")
    mock = MockAws(tmp_path_factory.mktemp("aws"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
    monkeypatch.setattr("moto.backends.list_of_moto_modules", lambda: _MOTO_MODULES)
    time_fleets(monkeypatch)
    s3fs.S3FileSystem.clear_instance_cache()
    mock.client = lambda service: boto3.session.Session().client(service, REGION)
    yield mock
    mock.close()


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A program, its input, a plan for 1 + 1 nodes and a cloud file, in the working folder."""
    monkeypatch.chdir(tmp_path)
    np.save("X.npy", np.random.default_rng(0).normal(size=(48, 6)))
    (tmp_path / "p.py").write_text(PROGRAM)
    (tmp_path / "ec2.toml").write_text(f'region = "{REGION}"\n')
    program = load_program(tmp_path / "p.py", [])
    plan = replace(
        hand_plan(program, 6, lambda _: (4, 1, 1), transient=1),
        bid=0.2,
        profiles=(PRESETS["c7i.2xlarge"].with_slots(1),),
        forecast=Forecast(1.5, 2.0, 0.5, 0.75),
    )
    plan.save("plan.json")
    command = ["run", "p.py", "--plan", "plan.json", "--cloud", "ec2.toml"]
    if not _EXPECTED:
        _EXPECTED.append(cm.run(program, plan=plan)["Y"])
    return SimpleNamespace(program=program, plan=plan, expected=_EXPECTED[0], command=command)


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action()` once, as that step of the program is about to be sent out."""
    job_by_job(monkeypatch)

    def arrange(step, action):
        send, done = DaskSession.send, []

        def send_after(session, command):
            if jobs_in(command) and command.work.piece.output > step and not done:
                done.append(action())
            send(session, command)

        monkeypatch.setattr(DaskSession, "send", send_after)

    return arrange
