"""A cluster from the plain `dask scheduler` and `dask worker` commands, over TLS."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from cumulon.runtime.backends.dask.transport.tls_keys import TlsKeys

LOOPBACK = "127.0.0.1"


class PlainDask:
    def __init__(
        self,
        folder: Path,
        host: str = LOOPBACK,
        prefix: Sequence[str] = (),
        python: Sequence[str] = (sys.executable,),
    ) -> None:
        """`prefix` is a command that runs the scheduler somewhere else."""
        self._python = python
        self.folder, keys = folder, TlsKeys.make()
        self.processes: list[subprocess.Popen[bytes]] = []
        (certificate := folder / "node.crt").write_text(keys.certificate)
        (key := folder / "node.key").write_text(keys.private_key)
        self.tls: dict[str, Any] = {
            "tls_ca_file": certificate,
            "tls_cert": certificate,
            "tls_key": key,
        }
        self.tls_flags = [f"--{name.replace('_', '-')}={path}" for name, path in self.tls.items()]
        facts = folder / "scheduler.json"
        flags = "--host", host, "--port", "0", "--scheduler-file", str(facts)
        scheduler = self._start(prefix, "scheduler", *flags)
        while scheduler.poll() is None:
            with suppress(OSError, ValueError):
                self.address: str = json.loads(facts.read_text())["address"]
                return
            time.sleep(0.05)
        raise RuntimeError((folder / "log").read_text())

    def worker(
        self, *flags: str, host: str = LOOPBACK, prefix: Sequence[str] = ()
    ) -> subprocess.Popen[bytes]:
        return self._start(
            prefix, "worker", self.address, "--host", host, "--nthreads", "1", *flags
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, prefix: Sequence[str], *arguments: str) -> subprocess.Popen[bytes]:
        dask = *self._python, "-P", "-m", "dask"
        quiet = "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [*prefix, *dask, *arguments, "--protocol", "tls", *self.tls_flags, *quiet],
                cwd=self.folder,
                env=os.environ | {"TMPDIR": str(self.folder)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process
