"""The three clouds' metadata services on loopback, as far as notices go."""

import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOKEN = "a-token"


class MetadataMock(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.deadline: datetime | None = None
        self.reclaimed = "this-vm"
        self.was_told = threading.Event()
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def give_notice(self, seconds: float) -> None:
        self.was_told.clear()
        self.deadline = datetime.now(UTC) + timedelta(seconds=seconds)

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *details: Any) -> None:
        """Its clients are killed in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    server: MetadataMock

    def do_PUT(self) -> None:
        is_asked_well = "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
        self._answer(TOKEN if self.path == "/latest/api/token" and is_asked_well else None)

    def do_GET(self) -> None:
        deadline, path, headers = self.server.deadline, self.path.partition("?")[0], self.headers
        answers: dict[str, str | None] = {}
        if headers["X-aws-ec2-metadata-token"] == TOKEN and deadline:
            action = {"action": "terminate", "time": f"{deadline:%Y-%m-%dT%H:%M:%S.%fZ}"}
            answers = {"/latest/meta-data/spot/instance-action": json.dumps(action)}
        elif headers["Metadata-Flavor"] == "Google":
            answers = {"/computeMetadata/v1/instance/preempted": "TRUE" if deadline else "FALSE"}
        elif headers["Metadata"] == "true" and "api-version=" in self.path:
            event = {"Resources": [self.server.reclaimed], "EventStatus": "Scheduled"}
            events = [event | {"EventType": "Freeze", "NotBefore": ""}]
            if deadline:
                events += [
                    event | {"EventType": "Preempt", "NotBefore": format_datetime(deadline, True)}
                ]
            answers["/metadata/scheduledevents"] = json.dumps({"Events": events})
            answers["/metadata/instance/compute/name"] = "this-vm"
        self._answer(answers.get(path))
        if deadline:
            self.server.was_told.set()

    def log_message(self, format: str, *arguments: Any) -> None:
        self.server.requests += 1

    def _answer(self, text: str | None) -> None:
        self.send_response(404 if text is None else 200)
        self.end_headers()
        self.wfile.write((text or "").encode())
