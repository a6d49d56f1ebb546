"""A run across hosts that share no folder, while a partition cuts a transient node off.

The hosts are network namespaces of this experiment's own, so it needs Linux, root and iproute2.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.reports.text.progress import progress_to
from experiments._support.common import experiment
from tests.support.plain_dask import PlainDask

WORKERS = "primary", "transient1", "transient2"
ADDRESSES = {name: f"10.77.0.{n}" for n, name in enumerate(["scheduler", "driver", *WORKERS], 1)}
CUT_OFF, CUT_AT = "transient2", 0.5
FROZEN_SECONDS = 3


def _ip(namespace: str, command: str) -> None:
    subprocess.run(["ip", "-n", namespace, *command.split()], check=True)


@contextmanager
def _hosts(prefix: str) -> Iterator[None]:
    """Each hangs on a switch, itself in a namespace. This computer's network is not touched."""
    with ExitStack() as cleanup:
        for name in ("switch", *ADDRESSES):
            subprocess.run(["ip", "netns", "add", prefix + name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", prefix + name])
        _ip(switch := f"{prefix}switch", "link add hub up type bridge")
        for name, address in ADDRESSES.items():
            _ip(switch, f"link add {name} master hub up type veth peer eth0 netns {prefix}{name}")
            for command in (
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                _ip(prefix + name, command)
        # As from a laptop, the driver has no way to the workers.
        for name in WORKERS:
            _ip(f"{prefix}driver", f"route add prohibit {ADDRESSES[name]}")
        yield


def _on(namespace: str, disk: Path) -> list[str]:
    """A command's prefix. Each host has an empty disk of its own at the same path."""
    script = 'mount -t tmpfs disk "$0" && TMPDIR="$0" exec "$@"'
    return ["ip", "netns", "exec", namespace, "sh", "-c", script, str(disk)]


def _drive(prefix: str, address: str, disk: str, size: int, tls: dict[str, Any]) -> dict[str, Any]:
    rng, folder, cut_at = np.random.default_rng(0), Path(disk), list[float]()
    expected, W = rng.normal(size=(4 * size, size)), rng.normal(size=(size, size)) / size**0.5
    np.save(folder / "X.npy", expected)
    X = cm.load(folder / "X.npy")
    for _ in range(8):
        X, expected = cm.tanh(X @ W), np.tanh(expected @ W)
    program, noticed = cm.Program(Y=X), list[float]()

    def cut(done: float) -> None:
        if done >= CUT_AT and not cut_at:
            # Its packets vanish, and no connection is closed.
            _ip(f"{prefix}switch", f"link set {CUT_OFF} nomaster")
            cut_at.append(time.monotonic())
        if len(cluster.nodes) < len(WORKERS):
            noticed.append(time.monotonic())

    terms: dict[str, Any] = {"primary": 1, "transient": 2, "frozen_after": FROZEN_SECONDS}
    with cm.connect(address, timeout=120, **terms, **tls) as cluster:
        calm = cm.run(program, cluster, tile=size // 2)
        with progress_to(cut):
            hit = cm.run(
                program, cluster, tile=size // 2, out=folder / "out", workdir=folder / "work"
            )
        _ip(f"{prefix}switch", f"link set {CUT_OFF} master hub")
        deadline = time.monotonic() + 60
        while len(cluster.nodes) < len(WORKERS) and time.monotonic() < deadline:
            time.sleep(0.1)
        saved = np.load(folder / "out" / "Y.npy")
        return {
            "kind": "measured",
            "tls": cluster.address.startswith("tls://"),
            "through_the_scheduler": not any(
                cluster.connection.workers.goes_straight_to(n.address) for n in cluster.nodes
            ),
            "bytes_through_driver": hit.stats["bytes_through_driver"],
            "hits": hit.stats["hits"],
            "tiles_recomputed": hit.stats["tiles_recomputed"],
            "seconds_until_left": noticed[0] - cut_at[0],
            "calm_seconds": calm.stats["seconds"],
            "seconds": hit.stats["seconds"],
            "same_bits": np.array_equal(saved, calm["Y"]),
            "relative_error": float(np.linalg.norm(saved - expected) / np.linalg.norm(expected)),
            "taken_back_once_healed": len(cluster.nodes) == len(WORKERS),
        }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Five hosts: a driver, and the plain Dask commands over TLS with 1 + 2 workers. Eight
    multiplies of a matrix in a file; half way, one transient node is taken off the switch.
    """
    prefix = f"cumulon{os.getpid()}-"
    with TemporaryDirectory() as name, _hosts(prefix):
        # Only the keys and the log are common to the hosts, and cumulon sees neither.
        (disk := Path(name, "disk")).mkdir()
        with PlainDask(Path(name), ADDRESSES["scheduler"], _on(f"{prefix}scheduler", disk)) as dask:
            for worker in WORKERS:
                place = _on(prefix + worker, disk)
                dask.worker("--no-nanny", "--name", worker, host=ADDRESSES[worker], prefix=place)
            task = json.dumps(
                [prefix, dask.address, disk, 200 if quick else 1500, dask.tls], default=str
            )
            code = (
                f"import json, sys, {__spec__.name} as this; "
                "print(json.dumps(this._drive(*json.loads(sys.argv[1]))))"
            )
            command = [*_on(f"{prefix}driver", disk), sys.executable, "-c", code, task]
            return dict(json.loads(subprocess.check_output(command, timeout=300)))


if __name__ == "__main__":
    main()
