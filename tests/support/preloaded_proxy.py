"""The command that `preloaded.python` gives. It imports little, to start quickly."""

import marshal
import os
import signal
import socket
import sys


def main() -> None:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"f"], [0, 1, 2])
    umask = os.umask(0)
    folder = os.getcwd()  # noqa: PTH109
    connection.sendall(marshal.dumps((sys.argv[2:], dict(os.environ), folder, umask)))
    answers = connection.makefile()
    pid = int(answers.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if (status := int(answers.readline())) < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
