"""Does what a page's code blocks say, as a reader in an empty folder would."""

import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tests.support import preloaded
from tests.support.helpers import ROOT, until

LOOPBACK = "127.0.0.1"
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks_of(name):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.S | re.M)


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True
    return False


class CommandFailed(Exception):
    """A `cumulon` command of the page ended with an error."""


class Reader:
    """`cumulon` commands and scripts run in this process, and servers in processes of their own."""

    def __init__(self, name, cli, monkeypatch):
        self.unread, self.done, self.servers = blocks_of(name), [], []
        self.port, self.page = free_port(), ModuleType("page")
        self._cli, self._monkeypatch = cli, monkeypatch
        monkeypatch.setitem(sys.modules, "page", self.page)

    def take(self, marker=""):
        """The first unread block that holds the marker, with this test's places in it."""
        self.unread.remove(block := next(each for each in self.unread if marker in each[1]))
        language, text = block
        places = {"10.0.0.5": LOOPBACK, "8786": self.port, "5555": self.port, "/srv": Path.cwd()}
        for theirs, ours in places.items():
            text = text.replace(theirs, str(ours))
        return language, text

    def run(self, marker=""):
        language, text = self.take(marker)
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                self.run_line(line)
        elif saved := re.match(r"# (\w+\.py)\n", text):
            Path(saved[1]).write_text(text)
        else:
            assert language == "python"
            exec(text, vars(self.page))

    def run_all(self):
        while self.unread:
            self.run()

    def end_servers(self):
        while self.servers:
            self.servers[-1].kill()
            self.servers.pop().wait()

    def run_line(self, line):
        words = shlex.split(os.path.expandvars(line), comments=True)
        if assignment := re.match(r"(?:export )?(\w+)=", line):
            value = _shell(f'{line}\nprintf %s "${assignment[1]}"')
            self._monkeypatch.setenv(assignment[1], value)
        elif words[:3] == ["cumulon", "queue", "serve"]:
            self._serve([*words, "--port", str(self.port)], lambda: "Serving at" in _log())
            self._monkeypatch.setenv("CUMULON_SERVER", f"{LOOPBACK}:{self.port}")
        elif words[0] == "cumulon":
            self.done.append(done := self._cli(*words[1:]))
            if done.status:
                raise CommandFailed(f"{line}\n{done.err}")
        elif words[0] == "dask":
            # Of a flag that is given twice, the page's own value counts.
            here = ["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0"]
            here += ["--port", str(self.port)] if words[1] == "scheduler" else []
            own = [word for word in words[2:] if word not in ("2>>dask.log", "&")]
            # A run that states no counts takes the workers that have joined by then.
            joined = 0 if words[1] == "scheduler" else _log().count("Registered to") + 1
            self._serve(
                [*words[:2], *here, *own],
                lambda: is_listening(self.port) and _log().count("Registered to") >= joined,
            )
        elif words[:3] == ["python", "-m", "moto.server"]:
            self._serve(words[2:-2], lambda: is_listening(self.port))
        elif words[0] == "python" and len(words) == 2:
            runpy.run_path(words[1], run_name="__main__")
        elif words[0] == "kill":
            self.end_servers()
        elif words[0] == "make":
            _shell(f"cd {shlex.quote(str(ROOT))}; make --dry-run {words[1]}")
        elif words[:3] == ["python3", "-m", "venv"] or words == [".", ".venv/bin/activate"]:
            pass  # These tests run in such an environment, and test_install.py makes new ones.
        elif words[:2] == ["pip", "install"]:
            extra = words[2].strip(".[]")
            assert not extra or f"\n{extra} =\n" in (ROOT / "setup.cfg").read_text()
        else:
            _shell(line)

    def _serve(self, words, is_ready):
        with Path("servers.log").open("ab") as log:
            command = [*preloaded.python(), "-m", *words]
            environment = os.environ | {"TMPDIR": str(Path.cwd())}
            server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.servers.append(server)
        until(lambda: server.poll() is not None or is_ready())
        assert server.poll() is None, _log()


def _log():
    return Path("servers.log").read_text()


def _shell(script):
    return subprocess.run(
        ["bash", "-ec", script], check=True, capture_output=True, text=True
    ).stdout
