"""moto's EC2 and S3 on loopback, where an instance really runs its start-up script.

Every address that it reports is a loopback one, and the script finds only doubles on its PATH.
"""

import base64
import io
import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from functools import cache, partial
from itertools import count
from types import SimpleNamespace
from urllib.parse import urlencode

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.ec2.models.amis import Ami
from moto.iam.models import iam_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Request, Response

from tests.integration.cloud.mock_account import MockAccount, refusal
from tests.integration.cloud.mock_market import MockMarket
from tests.support import preloaded

REGION = "us-east-1"
RECLAIMED = "Server.SpotInstanceTermination"
_ADDRESS = re.compile(r"(?<=>)\d+\.\d+\.\d+\.\d+(?=</(?:privateIpAddress|ipAddress|publicIp)>)")
# The apps hold only routes. What moto remembers is in its backends.
_shared_backend_app = cache(create_backend_app)
_DOUBLES = {
    "shutdown": "",
    "python3": "",
    "pip": "",
    "uv": "",
    "openssl": f'exec {shutil.which("openssl")} "$@"',
    "python": f'exec "{sys.executable}" -S "$@"',
    "mktemp": 'echo "$NODE_FOLDER"',
    "cloud-init": 'echo "$NODE_ID"',
    "hostname": 'echo "$NODE_ADDRESS "',
}


class MockAws:
    def __init__(self, folder):
        self.folder, self.backend = folder, ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        self.nodes, self.calls, self.node_environment = {}, [], {}
        self.account, self.dry_runs = MockAccount(), []
        self.market, self.clock = MockMarket(self), time.time
        self.boots = lambda node: True
        self.fault = lambda action, form, answer: None
        """May return a response in place of moto's, which `answer()` gives."""
        self.most_living = 0
        self.s3_requests, self.denied_keys = [], set()
        """The access key, method and path of each request, and the keys that S3 refuses."""
        self._app = DomainDispatcherApplication(_shared_backend_app)
        self._lock, self._numbers, self._loopback = threading.RLock(), count(1), {}
        (folder / "bin").mkdir()
        for name, body in _DOUBLES.items():
            self._install(name, body)
        self.start_dask_with(preloaded.python())
        for cpu in ("x86_64", "arm64"):
            name, image = f"al2023-ami-2023.9.1-kernel-6.1-{cpu}", f"ami-0000{len(cpu)}"
            self.backend.amis[image] = Ami(
                self.backend,
                image,
                name=name,
                architecture=cpu,
                owner_id="137112412989",
                public=True,
            )
        self._connect_default_vpc()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, Request.application(self._serve), threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    @property
    def living(self):
        with self._lock:
            return [each.id for each in self.backend.all_instances() if each.state != "terminated"]

    @property
    def groups(self):
        with self._lock:
            found = self.backend.describe_security_groups()
        return [group for group in found if group.name.startswith("cumulon")]

    @property
    def templates(self):
        with self._lock:
            return list(self.backend.launch_templates.values())

    @property
    def remains(self):
        return [*self.living, *self.groups, *self.templates]

    def start_dask_with(self, python):
        # Without site, Python finds the installed packages but not the checkout of cumulon.
        packages = sysconfig.get_path("purelib")
        self._install("dask", f'PYTHONPATH="{packages}" exec {shlex.join(python)} -S -m dask "$@"')

    def install_for(self, seconds):
        """Each new instance takes so long to install its packages."""
        self._install("pip", f"exec {shutil.which('sleep')} {seconds}")

    def add_instance_profile(self, name):
        iam = iam_backends[DEFAULT_ACCOUNT_ID]["aws"]
        if name in iam.instance_profiles:  # moto keeps it from one test to the next.
            return
        iam.create_instance_profile(name, "/", [])
        iam.create_role(name, "{}", "/", None, "", [], 3600)
        iam.add_role_to_instance_profile(name, name)

    def forms(self, action):
        return [form for name, form in self.calls if name == action]

    def commands_of(self, node):
        return (node.folder / "commands").read_text().splitlines()

    def console_of(self, node):
        return (node.folder / "console").read_text() if node.process else ""

    def end(self, name, reclaimed=False):
        with self._lock:
            self.backend.terminate_instances([name])
            self.nodes[name].was_reclaimed |= reclaimed
            self._power_off()

    def end_zone(self, zone, reclaimed=True):
        """It takes back its spot instances, and has no more."""
        with self._lock:
            self.market.capacity[zone] = 0
            for node in map(self.nodes.get, self.living):
                if node.is_spot and node.pool[0] == zone:
                    self.end(node.id, reclaimed)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for name in self.living:
            self.end(name)
        for group in self.groups:
            self.backend.delete_security_group(group_id=group.id)
        for template in self.templates:
            self.backend.delete_launch_template(template.name, None)
        self.backend.reservations.clear()

    def _connect_default_vpc(self):
        """As AWS does, and moto does not."""
        if not self.backend.internet_gateways:
            table = next(iter(self.backend.route_tables.values()))
            gateway = self.backend.create_internet_gateway()
            self.backend.attach_internet_gateway(gateway.id, table.vpc_id)
            self.backend.create_route(table.id, "0.0.0.0/0", gateway_id=gateway.id)

    def _install(self, name, body):
        note = f'echo {name} "$@" >> "$NODE_FOLDER/commands"'
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{note}\n{body}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def _serve(self, request):
        body = request.get_data()
        signature = request.headers.get("Authorization", "")
        service = signature.partition("/aws4_request")[0].rpartition("/")[2]
        form = request.form.to_dict() if service == "ec2" else {}
        if service in ("ec2", "iam") or "X-Amz-Target" in request.headers:
            target = request.headers.get("X-Amz-Target", "").rpartition(".")[2]
            asked = json.loads(body) if target else request.form.to_dict()
            if response := self.account.answer(service, target or asked["Action"], asked):
                return response
        if "/s3/" in signature:
            key = re.search(r"Credential=(\w+)", signature)[1]
            self.s3_requests.append((key, request.method, request.full_path))
            if key in self.denied_keys:
                return Response("<Error><Code>AccessDenied</Code></Error>", 403)

        def answer():
            if form.get("Action") == "GetConsoleOutput":
                if "DryRun" in form:
                    return refusal("DryRunOperation", 412)
                return self._console(self.nodes[form["InstanceId"]])
            if response := self.market.answer(form, partial(self._run_instances, request)):
                return response
            content, status, headers = self._ask_moto(request, body)
            if not form:
                return Response([content], status, headers)
            self._boot_new(form)
            self._power_off()
            return Response(_ADDRESS.sub(lambda m: self._loopback[m[0]], content.decode()), status)

        with self._lock:
            if "DryRun" in form:
                self.dry_runs.append(form)
                return answer()
            self.calls.append((form.get("Action"), form))
            return self.fault(form.get("Action"), form, answer) or answer()

    def _ask_moto(self, request, body):
        environ = request.environ | {"wsgi.input": io.BytesIO(body)}
        environ["CONTENT_LENGTH"] = str(len(body))
        environ.pop("werkzeug.request", None)
        content, status, headers = run_wsgi_app(self._app, environ, buffered=True)
        return b"".join(content), status, headers

    def _run_instances(self, request, form):
        known = set(self.nodes)
        content, status, _ = self._ask_moto(request, urlencode(form).encode())
        assert status.startswith("200"), content
        self._boot_new(form)
        return [name for name in self.nodes if name not in known]

    def _console(self, node):
        output = base64.b64encode(self.console_of(node).encode()).decode()
        return Response(f"<Response><output>{output}</output></Response>")

    def _boot_new(self, form):
        for instance in self.backend.all_instances():
            if instance.id in self.nodes:
                continue
            pid = os.getpid()
            address = f"127.{1 + pid // 256 % 250}.{pid % 256}.{next(self._numbers)}"
            self._loopback |= {instance.private_ip: address, instance.public_ip: address}
            node = self.nodes[instance.id] = SimpleNamespace(
                id=instance.id,
                address=address,
                folder=self.folder / instance.id,
                form=form,
                is_spot="InstanceMarketOptions.MarketType" in form,
                script=instance.user_data and instance.user_data.decode(),
                pool=(instance.placement.zone, instance.instance_type),
                began=self.clock(),
                ended=None,
                process=None,
                was_reclaimed=False,
            )
            if node.script and self.boots(node):
                self._boot(node)
        self.most_living = max(self.most_living, len(self.living))

    def _boot(self, node):
        node.folder.mkdir()
        (node.folder / "user-data").write_text(node.script)
        environment = {name: value for name, value in os.environ.items() if name[:4] == "AWS_"}
        environment |= {"PATH": str(self.folder / "bin"), "NODE_FOLDER": str(node.folder)}
        environment |= {"NODE_ID": node.id, "NODE_ADDRESS": node.address} | self.node_environment
        with (node.folder / "console").open("w") as console:
            node.process = subprocess.Popen(
                [shutil.which("bash"), node.folder / "user-data"],
                env=environment,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        threading.Thread(target=self._heed_shutdown, args=[node], daemon=True).start()

    def _heed_shutdown(self, node):
        if node.process.wait() != -signal.SIGKILL and "shutdown -h now" in self.commands_of(node):
            assert node.form["InstanceInitiatedShutdownBehavior"] == "terminate"
            self.end(node.id)

    def _power_off(self):
        living = self.living
        for node in self.nodes.values():
            if node.id not in living:
                node.ended = node.ended or self.clock()
            if node.was_reclaimed:
                # moto would forget it at the next call to end the instance.
                self.backend.get_instance(node.id).state_reason.code = RECLAIMED
            if node.process and node.ended and not hasattr(node, "is_off"):
                node.is_off = True
                with suppress(ProcessLookupError):
                    os.killpg(node.process.pid, signal.SIGKILL)
