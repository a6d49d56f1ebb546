"""Gets a run's private key to its instances, without letting a read-only role see it.

User data holds only the run's certificate. Each instance makes a key of its own, and prints its
fingerprint on its console, which only it can write. The run's key is then sent to it over TLS: the
sender checks that fingerprint, and the instance checks that the sender holds the run's key.
"""

import asyncio
import hashlib
import re
import socket
import ssl
from contextlib import suppress
from time import monotonic

from cumulon.cloud.aws.boot.startup import FINGERPRINT_MARK, SCHEDULER_PORT
from cumulon.cloud.aws.fleet import Fleet
from cumulon.runtime.backends.dask.transport.tls_keys import TlsKeys

CONNECT_SECONDS = 2.0
_FINGERPRINT = re.compile(rf"{FINGERPRINT_MARK} ([0-9A-F]{{64}})\b")


class Fingerprints:
    """The fingerprints of the keys that a fleet's instances have made."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._known, self._next_poll = fleet, dict[str, str](), 0.0

    def known(self) -> dict[str, str]:
        """The fingerprint of each living instance that has printed one."""
        living = self._fleet.meter.living
        if monotonic() >= self._next_poll:
            for name in set(living) - self._known.keys():
                if shown := _FINGERPRINT.search(self._fleet.console_of(name)):
                    self._known[name] = shown[1]
            self._next_poll = monotonic() + self._fleet.timing.console_poll_seconds
        return {name: self._known[name] for name in living if name in self._known}


def offer_key(keys: TlsKeys, host: str, fingerprint: str) -> bool:
    """Sends the key if the host has that fingerprint. Returns whether it serves with it already."""
    context = keys.for_client().get_connection_args("client")["ssl_context"]
    # No authority has signed the instance's certificate. The fingerprint is checked in its place.
    context.verify_mode = ssl.CERT_NONE
    with (
        suppress(OSError),
        socket.create_connection((host, SCHEDULER_PORT), CONNECT_SECONDS) as plain,
        context.wrap_socket(plain) as peer,
    ):
        certificate: bytes = peer.getpeercert(binary_form=True)
        if hashlib.sha256(certificate).hexdigest().upper() == fingerprint:
            peer.sendall(keys.private_key.encode())
            peer.unwrap()
        return certificate == ssl.PEM_cert_to_DER_cert(keys.certificate)
    return False


async def offer_key_to_all(keys: TlsKeys, fingerprints: dict[str, str]) -> None:
    """Runs in the scheduler, as only the head reaches the others. `fingerprints` are by host."""
    offers = (asyncio.to_thread(offer_key, keys, *each) for each in fingerprints.items())
    await asyncio.gather(*offers)
