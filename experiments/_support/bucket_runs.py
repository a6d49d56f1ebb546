"""A plan's forecast against its run from a bucket to a bucket, on paced nodes with no primary."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import cumulon as cm
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.model.timing import build_workload
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import BucketSpeed, ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.tiles.units import SECONDS_PER_HOUR
from experiments._support.disk_use import sampling_disks
from tests.support.s3_proxy import S3Proxy

SIZE, POLICY = ClusterSize(0, 2), StorePolicy(store="bucket")
BUCKET = BucketSpeed(1e9, connection_bytes_per_second=8e6, latency_seconds=0.03)
"""The proxy slows each connection and request, but cannot tell nodes apart."""
MACHINE = cm.Machine(
    name="paced",
    description="Slow enough for two cores to keep its pace.",
    on_demand_price=1.0,
    slots=1,
    memory_bytes=2**29,
    flops_per_second=3e8,
    elements_per_second=5e6,
    store_bytes_per_second=2e8,
    network_bytes_per_second=5e7,
    egress_bytes_per_second=5e7,
    ingress_bytes_per_second=5e7,
    task_seconds=0.04,
    tile_seconds=0.001,
    bucket=BUCKET,
)


class BucketCase(NamedTuple):
    shape: tuple[int, int]
    program: Callable[[cm.Matrix], cm.Program]
    syncs: tuple[int, ...] = ()


def _weights(columns: int) -> cm.Matrix:
    return cm.random.normal(size=(256, columns), seed=0)


def _power_iteration(A: cm.Matrix) -> cm.Program:
    Y = cm.random.normal(size=(128, A.shape[0]), seed=0)
    return cm.Program(Y=Y @ A @ A.T @ A @ A.T @ A, rewrite=False)


BUCKET_CASES = {
    "gram": BucketCase((2**18, 256), lambda X: cm.Program(G=X.T @ X)),
    "layer": BucketCase((2**17, 256), lambda X: cm.Program(Y=cm.tanh(X @ _weights(64)))),
    "power_iteration": BucketCase((4096, 4096), _power_iteration, (2, 4)),
}


def forecast_and_run(case: BucketCase, is_paced: bool = True) -> dict[str, tuple[float, float]]:
    """Each figure is a pair: predicted, and counted at the bucket or measured. Unpaced, the run is
    too short for its time to mean anything."""
    machine = MACHINE if is_paced else MACHINE.slowed(1e-3)
    with TemporaryDirectory() as name, closing(S3Proxy()) as proxy, proxy.as_aws():
        np.save(Path(name, "X.npy"), np.random.default_rng(0).normal(size=case.shape))
        program, url = case.program(cm.load(f"{proxy.new_bucket(name)}/X.npy")), proxy.new_bucket()
        splitter = Splitter(program.template, machine, policy=POLICY, moves_files=True)
        workload = build_workload(splitter, SIZE)
        syncs = dict.fromkeys(case.syncs, 1)
        plan = cm.Plan.of(workload.layout, machine.name, SIZE, None, syncs, POLICY.store)
        with cm.LocalCluster(*SIZE, pace=machine) as cluster:
            proxy.reset()
            if is_paced:
                proxy.latency_seconds = BUCKET.latency_seconds
                proxy.bytes_per_second = BUCKET.connection_bytes_per_second
            seconds, disk_bytes = _run(program, cluster, replace(plan, profiles=(machine,)), url)
            counted = proxy.total()
    traffic, storage = workload.calm_traffic(tuple(map(Sync, syncs))), workload.storage
    spilled_bytes = max(storage.peak_bytes / SIZE.nodes - machine.store_memory_bytes, 0)
    return {
        "requests": (traffic.requests, counted.requests),
        "bytes_from_store": (traffic.bytes_read, counted.bytes_read),
        "bytes_to_store": (traffic.bytes_written, counted.bytes_written),
        "disk_bytes": (spilled_bytes + storage.spool_bytes, disk_bytes),
        "seconds": (round(SECONDS_PER_HOUR * workload.unsynced_hours, 1), round(seconds, 1)),
    }


def _run(
    program: cm.Program, cluster: cm.LocalCluster, plan: cm.Plan, url: str
) -> tuple[float, int]:
    """Its seconds, and the most disk that a node took."""
    folders = cluster.connection.client.run(lambda dask_worker: dask_worker.local_directory)
    with ExitStack() as stack:
        samples = [
            stack.enter_context(sampling_disks(Path(folders[node.address]), [node.pid]))
            for node in cluster.nodes
        ]
        stats = cm.run(program, cluster, plan=plan, out=f"{url}/out", workdir=f"{url}/work").stats
    return stats["seconds"], max(map(max, samples))
