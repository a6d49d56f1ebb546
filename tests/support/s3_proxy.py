"""A loopback proxy in front of moto's S3 that counts requests, slows them and injects faults.

    def test_something(s3_proxy):  # the fixture of tests/conftest.py
        url = s3_proxy.new_bucket()
        s3_proxy.inject("slow down", kind="PUT", key="tiles/", times=3)
        ...
        assert s3_proxy.total("GET", key="X.npy").requests < 20

Start a LocalCluster after the proxy: its nodes take the address from this process's environment.
"""

import os
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from werkzeug.test import EnvironBuilder, run_wsgi_app

from tests.support.s3_folder import FileRange, answer_from_folder, error_answer

FAULTS = {
    "slow down": "Answers 503 SlowDown.",
    "error": "Answers 500.",
    "hang": "Never answers, until released. Then it closes the connection.",
    "cut request": "Closes the connection halfway through the request's body. Nothing is stored.",
    "cut response": "Carries it out, and closes the connection halfway through the answer.",
    "stall response": "Sends half of the answer, and then hangs.",
    "hold": "Takes the request, and carries it out when released, even if its sender is gone.",
}
_PACED_BYTES = 2**16
_bucket_numbers = count()


class Request(NamedTuple):
    kind: str
    """GET, HEAD, PUT, LIST, DELETE (also of many keys at once), COPY or MULTIPART."""
    key: str
    """With its bucket, as in "bucket/folder/X.npy". That of a LIST ends in its prefix."""
    status: int
    """0 if there was no answer."""
    bytes_read: int
    """Of the object, by the client."""
    bytes_written: int


class Total(NamedTuple):
    requests: int
    bytes_read: int
    bytes_written: int
    s3_gets: int
    s3_puts: int


@dataclass
class Fault:
    action: str
    kind: str | None
    key: str
    times: float
    skip: int
    hits: int = 0
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)

    def release(self):
        """Let go of what hangs or is held. Returns when one such request is over."""
        self.released.set()
        assert self.finished.wait(30)


class S3Proxy:
    def __init__(self, app=None):
        """`app` is the WSGI application behind it, and moto's S3 by default."""
        self.latency_seconds = 0.0
        self.bytes_per_second = None
        """Of each connection, either way."""
        self.requests, self.most_at_once = [], 0
        self._app, self._folders, self._faults, self._at_once = app, {}, [], 0
        # moto does not check a condition and write in one step.
        self._lock, self._app_lock = threading.Lock(), threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy, self._server.connections = self, set()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    @contextmanager
    def as_aws(self):
        """Point this process, and those that it starts, at the proxy."""
        import s3fs

        others = {name: value for name, value in os.environ.items() if name[:4] != "AWS_"}
        with mock.patch.dict(os.environ, others | self.environment, clear=True):
            s3fs.S3FileSystem.clear_instance_cache()
            try:
                yield self
            finally:
                s3fs.S3FileSystem.clear_instance_cache()

    def new_bucket(self, folder=None):
        """Its URL. With a `folder`, it is read-only and shows that folder's files, without moto."""
        name = f"bucket-{next(_bucket_numbers)}"
        if folder is None:
            self._ask_app("PUT", f"/{name}", {}, b"")
        else:
            self._folders[name] = folder
        return f"s3://{name}"

    def keys_in(self, url):
        listing = self._ask_app("GET", f"/{url.removeprefix('s3://')}?list-type=2", {}, b"")[2]
        return re.findall(r"<Key>(.*?)</Key>", listing.decode())

    def inject(self, action, kind=None, key="", times=1, skip=0):
        """Apply one of `FAULTS` to the next requests of this kind whose key matches this regex."""
        assert action in FAULTS
        with self._lock:
            self._faults.append(fault := Fault(action, kind, key, times, skip))
        return fault

    def total(self, *kinds, key=""):
        """Of the requests of these kinds, or of any, whose key matches this regex."""
        with self._lock:
            found = [each for each in self.requests if not kinds or each.kind in kinds]
        found = [each for each in found if re.search(key, each.key)]
        read = sum(each.bytes_read for each in found)
        gets = sum(each.kind in ("GET", "HEAD") for each in found)
        puts = sum(each.kind in ("PUT", "LIST", "COPY", "MULTIPART") for each in found)
        return Total(len(found), read, sum(each.bytes_written for each in found), gets, puts)

    def reset(self):
        """Forget the counts, the faults and the delays."""
        with self._lock:
            for fault in self._faults:
                fault.released.set()
            self.requests, self._faults, self.most_at_once = [], [], 0
            self.latency_seconds, self.bytes_per_second = 0.0, None

    def close(self):
        self.reset()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _note(self, request):
        with self._lock:
            self.requests.append(request)

    @contextmanager
    def _serving(self, kind, key):
        """Gives the fault that this request meets, if any."""
        with self._lock:
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
            fault = self._take_fault(kind, key)
        try:
            yield fault
        finally:
            with self._lock:
                self._at_once -= 1
            if fault:
                fault.finished.set()

    def _take_fault(self, kind, key):
        for fault in self._faults:
            if (
                fault.hits < fault.times
                and fault.kind in (None, kind)
                and re.search(fault.key, key)
            ):
                if fault.skip:
                    fault.skip -= 1
                    continue
                fault.hits += 1
                return fault
        return None

    def _answer(self, method, target, headers, body):
        url = urlsplit(target)
        bucket, _, key = unquote(url.path[1:]).partition("/")
        if bucket in self._folders:
            return answer_from_folder(self._folders[bucket], method, key, url.query, headers)
        return self._ask_app(method, target, headers, body)

    def _ask_app(self, method, target, headers, body):
        headers = list(headers.items())
        built = EnvironBuilder(target, self.url, method=method, headers=headers, data=body)
        environ = built.get_environ() | {"CONTENT_LENGTH": str(len(body))}
        with self._app_lock:
            content, status, answered = run_wsgi_app(self._app or _moto(), environ, buffered=True)
            return int(status[:3]), dict(answered), b"".join(content)


@cache
def _moto():
    from moto.s3.exceptions import NoSuchUpload
    from moto.s3.models import MultipartDict
    from moto.server import create_backend_app

    def refuse(_, upload):
        raise NoSuchUpload(upload)

    # moto would answer 500, which clients try again, where S3 answers 404.
    MultipartDict.__missing__ = refuse
    return create_backend_app("s3")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def _serve(self):
        proxy, (kind, key) = self.server.proxy, self._kind_and_key()
        with proxy._serving(kind, key) as fault:
            action = fault.action if fault else None
            length = int(self.headers.get("Content-Length", 0))
            body = self._receive(length // 2 if action == "cut request" else length)
            time.sleep(proxy.latency_seconds)
            written = len(body) if self.command == "PUT" else 0
            if fault:
                fault.reached.set()
            if action in ("hang", "hold"):
                fault.released.wait()
            if action in ("hang", "cut request") or len(body) < length:
                proxy._note(Request(kind, key, 0, 0, written))
                self.close_connection = True
                return
            if action == "slow down":
                status, headers, content = error_answer(503, "SlowDown")
            elif action == "error":
                status, headers, content = error_answer(500, "InternalError")
            else:
                status, headers, content = proxy._answer(
                    self.command, self.path, self.headers, body
                )
            self.close_connection |= (is_cut := action in ("cut response", "stall response"))
            sent = 0 if self.command == "HEAD" else len(content) // (2 if is_cut else 1)
            # Noted first, so that a client which has its answer also finds it counted.
            is_object = kind == "GET" and status < 300
            proxy._note(Request(kind, key, status, sent if is_object else 0, written))
            if sent or not is_cut:
                self._send(status, headers, content, sent)
            if action == "stall response":
                fault.released.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _kind_and_key(self):
        url = urlsplit(self.path)
        key, query = unquote(url.path[1:]), parse_qs(url.query, keep_blank_values=True)
        if "uploads" in query or "uploadId" in query:
            return "MULTIPART", key
        if "delete" in query:
            return "DELETE", key
        if "x-amz-copy-source" in self.headers:
            return "COPY", key
        if self.command == "GET" and "/" not in key.rstrip("/"):
            return "LIST", f"{key.rstrip('/')}/{query.get('prefix', [''])[0]}"
        return self.command, key

    def _receive(self, length):
        if not (speed := self.server.proxy.bytes_per_second):
            return self.rfile.read(length)
        # Otherwise the system would take most of the body at once, unlike a slow link.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _PACED_BYTES)
        pieces, start = [], time.monotonic()
        for done in range(0, length, _PACED_BYTES):
            pieces.append(self.rfile.read(min(_PACED_BYTES, length - done)))
            time.sleep(max(start + (done + len(pieces[-1])) / speed - time.monotonic(), 0))
        return b"".join(pieces)

    def _send(self, status, headers, content, length):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        speed, start = self.server.proxy.bytes_per_second, time.monotonic()
        step = _PACED_BYTES if speed else max(length, 1)
        for done in range(0, length, step):
            stop = min(done + step, length)
            if speed:
                time.sleep(max(start + stop / speed - time.monotonic(), 0))
            if isinstance(content, FileRange):
                with content.path.open("rb") as file:
                    self.connection.sendfile(file, content.start + done, stop - done)
            else:
                self.connection.sendall(memoryview(content)[done:stop])
