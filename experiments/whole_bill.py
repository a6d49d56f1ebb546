"""Each item of a run's metered bill on the mock cloud, beside the plan's forecast of it."""

import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np

import cumulon as cm
from cumulon.cli.main import cumulon
from cumulon.cli.program_file import load_program
from cumulon.cloud.aws import fleet_cluster
from cumulon.runtime.backends.dask.file_access import FileAccessProbe
from cumulon.runtime.backends.dask.plugins.messages import TenantConfig
from cumulon.tiles.units import SECONDS_PER_HOUR
from experiments._support.bucket_runs import BUCKET, MACHINE
from experiments._support.common import experiment
from tests.integration.cloud.mock_aws import REGION, MockAws
from tests.support.s3_proxy import S3Proxy

PROGRAM = """
import cumulon as cm

def program(path: str, steps: int):
    A = cm.load(path)
    Y = cm.random.normal(size=(256, A.shape[0]), seed=0)
    for _ in range(steps):
        Y = cm.tanh(Y @ A)
    return cm.Program(Y=Y)
"""
NODE = replace(MACHINE, name="m5.large", on_demand_price=0.096)
SPOT_PRICE = 0.035
LOSSES_PER_HOUR = 10
"""So high that a run of two minutes is worth syncing, and so has storage to pay for."""


def compare(primary: int, size: int, steps: int, boot_seconds: int) -> dict[str, Any]:
    """With no primary node, the files are in the bucket. With one, they are on this computer."""
    with TemporaryDirectory() as folder, chdir(folder), _mock_cloud(boot_seconds) as (aws, proxy):
        Path("in").mkdir()
        np.save("in/A.npy", np.random.default_rng(0).normal(0, size**-0.5, (size, size)))
        Path("p.py").write_text(PROGRAM)
        aws.add_instance_profile(profile := f"nodes-{time.time_ns()}")
        Path("ec2.toml").write_text(f'region = "{REGION}"\ninstance_profile = "{profile}"')
        inputs = "in" if primary else proxy.new_bucket(Path("in").resolve())
        out = "out" if primary else f"{proxy.new_bucket()}/out"
        settings = f"path={inputs}/A.npy", f"steps={steps}"
        advice = cm.optimize(
            load_program(Path("p.py"), settings),
            machine=NODE,
            primary=primary,
            store="nodes" if primary else "bucket",
            max_transient=2,
            spot_price=SPOT_PRICE,
            interruptions_per_hour=LOSSES_PER_HOUR,
            capacity_wait="10s",
            boot_time=f"{boot_seconds}s",
            delta=1,
            model_error=0,
        )
        advice.plan.save("plan.json")
        flags = "--plan", "plan.json", "--cloud", "ec2.toml", "--out", out, "--yes", "--json"
        with redirect_stdout(printed := io.StringIO()):
            words = ["run", "p.py", *flags, *(f"--set={each}" for each in settings)]
            cumulon.main(words, standalone_mode=False)
    bill, outcomes = json.loads(printed.getvalue())["bill"], advice.outcomes
    # The mock takes no node away, so the run is one of the simulated runs that had no hit.
    is_calm = ~outcomes.was_hit
    forecast = {
        name: float(np.broadcast_to(dollars, is_calm.shape)[is_calm].mean())
        for name, dollars in outcomes.bill._asdict().items()
    }
    seconds = boot_seconds + SECONDS_PER_HOUR * float(outcomes.hours[is_calm].mean())
    pairs = {name: (forecast[name], bill["items"][name]) for name in forecast}
    pairs["cost"] = sum(forecast.values()), bill["cost"]
    pairs["seconds"] = seconds, SECONDS_PER_HOUR * bill["hours"]
    return {"nodes": advice.plan.size, "syncs": advice.plan.syncs} | {
        name: {
            "forecast": expected,
            "metered": found,
            "ratio": found / expected if expected else None,
        }
        for name, (expected, found) in pairs.items()
    }


@contextmanager
def _mock_cloud(boot_seconds: int) -> Iterator[tuple[MockAws, S3Proxy]]:
    with ExitStack() as stack:
        proxy = stack.enter_context(closing(S3Proxy()))
        stack.enter_context(proxy.as_aws())
        proxy.latency_seconds = BUCKET.latency_seconds
        proxy.bytes_per_second = BUCKET.connection_bytes_per_second
        (folder := Path("aws").resolve()).mkdir()
        aws = stack.enter_context(closing(MockAws(folder)))
        aws.account.spot_price = SPOT_PRICE
        aws.install_for(boot_seconds)
        # The mock's quotas must not reach the user's own plans.
        places = {"AWS_ENDPOINT_URL": aws.url, "AWS_ENDPOINT_URL_S3": proxy.url}
        stack.enter_context(mock.patch.dict(os.environ, places, XDG_DATA_HOME=str(folder)))
        paced = partial(TenantConfig, pace=NODE)
        stack.enter_context(mock.patch.object(fleet_cluster, "TenantConfig", paced))
        # Mock instances share this computer's processors and its disk. Real ones do not.
        stack.enter_context(mock.patch.object(fleet_cluster, "busy_cpu_seconds", time.process_time))
        stack.enter_context(_without_local_files())
        yield aws, proxy


def _without_local_files() -> Any:
    reads, writes = FileAccessProbe.reads, FileAccessProbe.writes

    async def reads_remote(probe: FileAccessProbe, node: str, file: Any) -> bool:
        return not file.files[0].is_local and await reads(probe, node, file)

    async def writes_remote(probe: FileAccessProbe, node: str, sink: Any) -> bool:
        return "://" in sink.path and await writes(probe, node, sink)

    return mock.patch.multiple(FileAccessProbe, reads=reads_remote, writes=writes_remote)


def measure(quick: bool) -> dict[str, Any]:
    """Run `cumulon run --cloud` on paced mock instances, and compare each item of its bill."""
    if quick:
        return {"one_primary": compare(1, 512, 2, 1)}
    return {"no_primary": compare(0, 2048, 22, 20), "one_primary": compare(1, 2048, 22, 20)}


main = experiment(measure)

if __name__ == "__main__":
    main()
