"""Stands for `dask_kubernetes.operator`. It runs one pod of each group, as a local process."""

import shlex
from contextlib import ExitStack
from types import SimpleNamespace

from distributed import Client

from tests.integration.docs.reader import LOOPBACK


def make_worker_spec(image, n_workers, worker_command="dask-worker"):
    container = {"image": image, "args": worker_command.split()}
    return {"replicas": n_workers, "spec": {"containers": [container]}}


def make_cluster_spec(name, image, **worker):
    scheduler = {"spec": {"containers": [{"image": image, "args": ["dask-scheduler"]}]}}
    parts = {"scheduler": scheduler, "worker": make_worker_spec(image, **worker)}
    return {"metadata": {"name": name}, "spec": parts}


def operator_for(reader):
    address, pods = f"tcp://{LOOPBACK}:{reader.port}", []

    def start(pod, *more):
        pods.append(pod["spec"])
        reader.run_line(shlex.join([*pod["spec"]["containers"][0]["args"], *more]))

    class KubeCluster(ExitStack):
        def __init__(self, custom_cluster_spec):
            super().__init__()
            self._name, parts = custom_cluster_spec["metadata"]["name"], custom_cluster_spec["spec"]
            self.callback(reader.end_servers)
            start(parts["scheduler"])
            self.add_worker_group("default", parts["worker"])

        def add_worker_group(self, name, custom_spec):
            start(custom_spec, address, "--name", f"{self._name}-{name}-worker-0")

        def get_client(self):
            return self.enter_context(Client(address))

    builders = {"make_cluster_spec": make_cluster_spec, "make_worker_spec": make_worker_spec}
    return SimpleNamespace(KubeCluster=KubeCluster, pods=pods, **builders)
