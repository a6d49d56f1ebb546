"""Runs on a new instance, before Dask: waits for the run's private key, and prints it.

Its text goes into the start-up script, so it needs only the standard library.
"""

import socket
import ssl
import sys
from contextlib import suppress
from time import monotonic

CONNECTION_SECONDS = 10.0


def receive_key(address: tuple[str, int], timeout_seconds: float) -> bytes:
    """Only a caller that proves that it holds the key of run.crt gets past the handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("own.crt", "own.key")
    context.load_verify_locations("run.crt")
    context.verify_mode = ssl.CERT_REQUIRED
    deadline = monotonic() + timeout_seconds
    with socket.create_server(address) as listener:
        while (seconds_left := deadline - monotonic()) > 0:
            listener.settimeout(seconds_left)
            with suppress(OSError), listener.accept()[0] as plain:
                plain.settimeout(CONNECTION_SECONDS)
                with context.wrap_socket(plain, server_side=True) as caller:
                    key = caller.makefile("rb").read()
                if key.endswith(b"-----END PRIVATE KEY-----\n"):
                    return key
    sys.exit("the run's key did not come")


if __name__ == "__main__":
    host, port, seconds = sys.argv[1:]
    sys.stdout.buffer.write(receive_key((host, int(port)), float(seconds)))
