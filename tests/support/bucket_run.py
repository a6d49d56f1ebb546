"""A run from a bucket to a bucket on two transient nodes, which loses its driver and its workers.

As a command it is one driver: `python -m tests.support.bucket_run PYTHON URL OUT HARM...`.
"""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partialmethod
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.reports.text.progress import progress_to
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.runtime.scheduler.config import Timing
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.remote_folder import RemoteFolder
from tests.support import preloaded
from tests.support.s3_proxy import S3Proxy

COLUMNS, STEPS = 128, 16


def drive(url, out, harms):
    """`harms` are like "0.4:workers" and "0.3:driver", in order, by shares of the run."""
    X, W = cm.load(f"{url}/X.npy"), cm.load(f"{url}/W.npy")
    program = cm.Program(Y=cm.iterate(lambda Y: cm.tanh(Y @ W + X), cm.tanh(X), STEPS).state)
    waiting = [harm.split(":") for harm in harms]
    tiles = RemoteFolder(f"{url}/{out}.cumulon-work/cumulon-run/tiles")
    with cm.LocalCluster(primary=0, transient=2, threads=1) as cluster:

        def harm_if_due(done):
            if not waiting or done < float(waiting[0][0]):
                return
            if waiting[0][1] == "workers":
                cluster.remove(cluster.nodes)
                cluster.add(transient=2)
                del waiting[0]
            elif tiles.listing():
                os.kill(os.getpid(), signal.SIGKILL)

        with progress_to(harm_if_due):
            # Job by job, so that the harms find checkpoints at any size.
            timing, save = Timing(batch_seconds=0), SaveOptions(f"{url}/{out}", resume=True)
            return run_with(program, cluster, RunOptions(save=save, timing=timing)).stats


def in_new_driver(url, out, *harms):
    """Its statistics, or None if it was killed."""
    command = [
        preloaded.executable(),
        "-m",
        __spec__.name,
        preloaded.executable(),
        url,
        out,
        *harms,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if done.returncode == -signal.SIGKILL:
        return None
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def on_mock_s3(rows: int) -> dict[str, Any]:
    with closing(S3Proxy()) as proxy, proxy.as_aws():
        return calm_and_harmed(proxy, rows)


def calm_and_harmed(proxy, rows):
    X = np.random.default_rng(0).normal(size=(rows, COLUMNS))
    bucket = RemoteFolder(url := proxy.new_bucket())
    W = np.random.default_rng(1).normal(size=(COLUMNS, COLUMNS)) / COLUMNS
    for name, array in ("X.npy", X), ("W.npy", W):
        np.save(content := io.BytesIO(), array)
        bucket.write(name, content.getbuffer())
    calm = drive(url, "calm", [])
    killed = in_new_driver(url, "harmed", "0.25:driver")
    harmed = in_new_driver(url, "harmed", "0.45:workers", "0.65:workers", "0.85:workers")
    expected = np.tanh(X)
    for _ in range(STEPS):
        expected = np.tanh(expected @ W + X)
    saved = bucket.read("harmed/Y.npy")
    return {
        "input_bytes": X.nbytes,
        "driver_was_killed": killed is None and harmed["resumed"],
        "losses_of_all_workers": harmed["hits"],
        "same_bits": saved == bucket.read("calm/Y.npy"),
        "largest_error": float(abs(np.load(io.BytesIO(saved)) - expected).max()),
        "share_through_driver": max(run["bytes_through_driver"] for run in (calm, harmed))
        / X.nbytes,
        "files_left": sorted(
            bucket.listing().keys() - {"X.npy", "W.npy", "calm/Y.npy", "harmed/Y.npy"}
        ),
    }


if __name__ == "__main__":
    # The killed driver's lease would otherwise last half a minute.
    Lease.__init__ = partialmethod(Lease.__init__, renew_seconds=0.5, expiry_seconds=2)
    with preloaded.local_clusters(lambda: sys.argv[1]):
        print(json.dumps(drive(sys.argv[2], sys.argv[3], sys.argv[4:])))
