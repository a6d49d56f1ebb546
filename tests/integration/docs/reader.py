"""Does what a page's code blocks say, as a reader in an empty folder would."""

import ast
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

from tests.integration.docs.terminal import CommandFailed
from tests.support import preloaded
from tests.support.helpers import ROOT, until

LOOPBACK = "127.0.0.1"
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
SLOW_BLOCKS = {
    "test_the_readmes_make_targets": ("README", ["make demo"]),
    "test_the_readme_rents_machines": ("README", ["cumulon plan"]),
    "test_the_tutorial_in_a_terminal": ("tutorial", ["pip install", "BUCKET="]),
    "test_the_queue_in_a_terminal": ("queue", ["pip install"]),
    "test_the_page_on_ec2_to_its_end": ("ec2", ["pip install", "EC2Cluster", "--detach"]),
    "test_a_real_calibration": ("machines", ["cumulon calibrate"]),
    "test_the_kubernetes_recipe": ("clusters", ["KubeCluster", "NetworkPolicy", "kubectl"]),
    "test_the_skypilot_recipe": ("clusters", ["# node.yaml", "pip wheel", "ssh -f", "sky down"]),
}
"""The page of each slow test, and a piece of each block that only it must run to the end."""


def blocks_of(name):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.S | re.M)


def blocks_owed_by(test, page):
    """The test that is named after a page owes every block that no slow test does."""

    def of_slow_test(name):
        its_page, markers = SLOW_BLOCKS[name]
        blocks = blocks_of(page) if its_page == page else []
        return [block for block in blocks if any(marker in block[1] for marker in markers)]

    if test in SLOW_BLOCKS:
        return of_slow_test(test)
    left = [block for name in SLOW_BLOCKS for block in of_slow_test(name)]
    return [block for block in blocks_of(page) if block not in left]


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True
    return False


class _NotingStatements(ast.NodeTransformer):
    """Makes each statement note that it ran, which shows a function that nothing calls."""

    def __init__(self, block_number, waiting):
        self._block_number, self._waiting = block_number, waiting

    def visit(self, node):
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        self._waiting.add(key := (self._block_number, node.lineno, ast.unparse(node)))
        note = ast.parse(f"__import__('page').waiting.discard({key!r})").body
        return [*note, self.generic_visit(node)]


class Reader:
    """`cumulon` commands and scripts run in this process, and servers in processes of their own.

    While it has a `terminal`, it types every command there instead.
    """

    def __init__(self, blocks, cli, monkeypatch):
        self.unread, self.done, self.servers, self.terminal = list(blocks), [], [], None
        self.port, self.page = free_port(), ModuleType("page")
        self.places = {"10.0.0.5": LOOPBACK, "8786": self.port, "5555": self.port}
        self.places["/srv"] = Path.cwd()
        self.page.waiting, self._finished = set(), []
        self._number = {block: number for number, block in enumerate(blocks)}
        self._cli, self._monkeypatch = cli, monkeypatch
        monkeypatch.setitem(sys.modules, "page", self.page)

    def not_run(self, blocks):
        """Those of the blocks that did not get to their end, and the statements that never ran."""
        unfinished = [block[1] for block in blocks if block not in self._finished]
        owed = {self._number[block] for block in blocks}
        return unfinished + [line for number, _, line in self.page.waiting if number in owed]

    def take(self, marker):
        """A block that is no code, such as a command's output, for the test to compare."""
        block, text = self._next(marker)
        assert block[0] in ("", "text"), "code must be run"
        self._finished.append(block)
        return block[0], text

    def save(self, marker, path):
        """A file of settings, which a command of the test then reads."""
        block, text = self._next(marker)
        assert block[0] in ("toml", "yaml"), "code must be run"
        Path(path).write_text(text)
        self._finished.append(block)

    def leave(self, *markers):
        """Passes over blocks. They do not count as run, so a slow test must owe them."""
        for marker in markers:
            self._next(marker)

    def rehearse(self, marker, without=()):
        """Runs a block but for the lines that begin so. It does not count as run either."""
        for line in _lines(self._next(marker)[1]):
            if not line.startswith(without):
                self.run_line(line)

    def run(self, marker="", last_may_say=None):
        """The block's last command may fail, if its message matches `last_may_say`."""
        block, text = self._next(marker)
        if block[0] == "sh":
            *lines, last = _lines(text)
            for line in lines:
                self.run_line(line)
            try:
                self.run_line(last)
            except CommandFailed as error:
                if not (last_may_say and re.search(last_may_say, str(error))):
                    raise
        elif saved := re.match(r"# (\w+\.py)\n", text):
            Path(saved[1]).write_text(text)
        else:
            assert block[0] == "python"
            noting = _NotingStatements(self._number[block], self.page.waiting)
            exec(compile(noting.visit(ast.parse(text)), "<string>", "exec"), vars(self.page))
        self._finished.append(block)

    def _next(self, marker):
        """The first unread block that holds the marker, and its text with this test's places."""
        self.unread.remove(block := next(each for each in self.unread if marker in each[1]))
        text = block[1]
        for theirs, ours in self.places.items():
            text = text.replace(theirs, str(ours))
        return block, text

    def run_all(self):
        while self.unread:
            self.run()

    def end_servers(self):
        while self.servers:
            self.servers[-1].kill()
            self.servers.pop().wait()

    def run_line(self, line):
        words = shlex.split(os.path.expandvars(line), comments=True)
        if self.terminal:
            self._type(line)
        elif assignment := re.match(r"(?:export )?(\w+)=", line):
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
        else:
            # Anything else could change the tests' own environment, or reach another computer.
            assert words[0] in ("openssl", "cp"), f"this needs a terminal: {line}"
            _shell(line)

    def _type(self, line):
        if line.startswith("cumulon queue serve"):
            self.terminal.start(f"{line} --port {self.port} &", lambda log: "Serving at" in log)
            self.terminal.type(f"export CUMULON_SERVER={LOOPBACK}:{self.port}")
        elif line.endswith("&"):
            self.terminal.start(line, lambda _: is_listening(self.port))
        else:
            self.terminal.type(line)

    def _serve(self, words, is_ready):
        with Path("servers.log").open("ab") as log:
            command = [*preloaded.python(), "-m", *words]
            environment = os.environ | {"TMPDIR": str(Path.cwd())}
            server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.servers.append(server)
        until(lambda: server.poll() is not None or is_ready())
        assert server.poll() is None, _log()


def _lines(text):
    return text.replace("\\\n", " ").splitlines()


def _log():
    return Path("servers.log").read_text()


def _shell(script):
    return subprocess.run(
        ["bash", "-ec", script], check=True, capture_output=True, text=True
    ).stdout
