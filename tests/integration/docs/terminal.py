"""A real shell, which keeps its variables, folder and background jobs from line to line."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import until


class CommandFailed(Exception):
    """A command of the page ended with an error."""


def new_users_environment():
    """It finds this version of Python, but neither the checkout nor the tests' own packages."""
    ours = str(Path(sys.executable).parent)
    path = [folder for folder in os.get_exec_path() if folder != ours]
    hidden = "PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "PYTEST_"
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)} | {
        "PATH": os.pathsep.join([f"{sys.base_prefix}/bin", *path]),
        "PIP_REQUIRE_VIRTUALENV": "1",
        # pip reads this one backwards. It spares compiling the modules that nothing imports.
        "PIP_NO_COMPILE": "0",
        "UV_PYTHON_DOWNLOADS": "never",
    }


class Terminal:
    def __init__(self, logs, environment):
        self._logs, self.printed = logs, []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._shell = subprocess.Popen(["bash"], env=environment, process_group=0, **pipes)

    def type(self, line):
        """Answers a question with yes, and returns what the line printed."""
        self._log = self._logs / f"{len(self.printed)}.log"
        script = f"{{ {line}\n}} <<<y >{shlex.quote(str(self._log))} 2>&1; echo $?"
        print(script, file=self._shell.stdin, flush=True)
        status = self._shell.stdout.readline()
        self.printed.append(self._log.read_text())
        if status != "0\n":
            raise CommandFailed(f"{line}\n{self.printed[-1]}")
        return self.printed[-1]

    def start(self, line, is_ready):
        """For a server, whose line ends in `&`. `is_ready` gets what it has printed."""
        self.type(line)
        log = self._log
        until(lambda: is_ready(log.read_text()) or self.type(f"kill -0 $! || ! cat '{log}'"))

    def close(self):
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
