"""A `python` command that starts at once, by forking a server that has imported the libraries.

The command is a small proxy. It lends the forked process its arguments, environment, folder and
standard streams, passes on SIGINT and SIGTERM, and ends as that process does. If the proxy is
killed, so is the process. Tests of how a real process starts or ends must use `sys.executable`.
"""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

_HERE = Path(__file__).parent


@cache
def python() -> tuple[str, ...]:
    """Takes -S and -P, then `-m MODULE` or `-c CODE`, then the program's arguments."""
    folder = tempfile.mkdtemp(prefix="preloaded-")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-S", "-P", _HERE / "preloaded_server.py", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            # BLAS threads do not survive a fork.
            env={"PYTHONPATH": sysconfig.get_path("purelib"), "OPENBLAS_NUM_THREADS": "1"},
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    return sys.executable, "-I", "-S", os.fspath(_HERE / "preloaded_proxy.py"), address
