"""`sky`, `ssh` and `kubectl`, as far as the recipes use them. Anything else is refused.

A machine is a folder under $MACHINES, with a Python of its own and a loopback address.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import venv
from contextlib import suppress
from pathlib import Path
from typing import Literal

import click
import msgspec
import psutil
import yaml


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Resources(Strict):
    infra: str
    instance_type: str


class Task(Strict):
    resources: Resources
    workdir: str
    envs: dict[str, str]
    setup: str
    run: str


class Selector(Strict, rename="camel"):
    match_labels: dict[str, str]


class Peer(Strict, rename="camel"):
    pod_selector: Selector | None = None
    namespace_selector: Selector | None = None


class Rules(Strict, rename="camel"):
    pod_selector: Selector
    ingress: list[dict[Literal["from"], list[Peer]]]


class NetworkPolicy(Strict, rename="camel"):
    api_version: Literal["networking.k8s.io/v1"]
    kind: Literal["NetworkPolicy"]
    metadata: dict[Literal["name"], str]
    spec: Rules


def install(folder):
    """Into `bin`, which must come before the real programs on the PATH."""
    (folder / "bin").mkdir()
    for name in COMMANDS:
        _script(folder / "bin" / name, shlex.join(["exec", sys.executable, "-P", __file__, name]))


def _script(path, command):
    path.write_text(f'#!/bin/sh\n{command} "$@"\n')
    path.chmod(0o755)


def _home(name):
    return Path(os.environ["MACHINES"], name)


def _machine(name):
    return json.loads((_home(name) / "machine.json").read_text())


def _launch(name, file, overrides, is_spot):
    task = msgspec.convert(yaml.safe_load(file), Task)
    shutil.copytree(task.workdir, workdir := _home(name) / "sky_workdir")
    address = f"127.0.0.{2 + len([*_home('').glob('*/machine.json')])}"
    venv.create(system := _home(name) / "system", with_pip=True, symlinks=True)
    _script(system / "bin" / "hostname", f"echo {address} #")
    passed = "AWS_", "PIP_", "UV_", "SSL_"
    environment = {key: value for key, value in os.environ.items() if key.startswith(passed)}
    environment |= {"HOME": str(_home(name)), "UV_CACHE_DIR": str(_home("uv-cache"))}
    environment |= {"PATH": f"{system}/bin:{sys.base_prefix}/bin:{os.defpath}"}
    variables = environment | task.envs | dict(each.split("=", 1) for each in overrides)
    subprocess.run(["bash", "-ec", task.setup], cwd=workdir, env=variables, check=True)
    with (_home(name) / "run.log").open("w") as log:
        variables["SKYPILOT_NODE_IPS"] = address
        streams = {"stdout": log, "stderr": log}
        job = subprocess.Popen(["bash", "-ec", task.run], cwd=workdir, env=variables, **streams)
    facts = {"pid": job.pid, "is_spot": is_spot, "environment": environment}
    (_home(name) / "machine.json").write_text(json.dumps(facts))


def _end(name):
    job = psutil.Process(_machine(name)["pid"])
    for process in [job, *job.children(recursive=True)]:
        process.kill()


def _required_flag(*names):
    """Without these, the real command would wait for an answer or for its job."""
    return click.option(*names, flag_value="given", required=True, expose_value=False)


yes, detached = _required_flag("-y", "--yes"), _required_flag("-d", "--detach-run")
sky, kubectl = click.Group("sky"), click.Group("kubectl")
sky.add_command(jobs := click.Group("jobs"))


@sky.command("launch")
@yes
@detached
@click.option("-c", "--cluster", required=True)
@click.argument("file", type=click.File())
def launch_cluster(cluster, file):
    _launch(cluster, file, [], is_spot=False)


@jobs.command("launch")
@yes
@detached
@click.option("-n", "--name", required=True)
@click.option("--use-spot", is_flag=True)
@click.option("--env", multiple=True)
@click.argument("file", type=click.File())
def launch_job(name, use_spot, env, file):
    _launch(name, file, env, use_spot)


@jobs.command()
@yes
@click.option("-n", "--name", required=True)
def cancel(name):
    _end(name)


@sky.command()
@yes
@click.argument("cluster")
def down(cluster):
    _end(cluster)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-f", "in_background", is_flag=True)
@click.option("-N", "only_forwards", is_flag=True)
@click.option("-L", "forwarding")
@click.argument("host")
@click.argument("command", nargs=-1)
def ssh(in_background, only_forwards, forwarding, host, command):
    environment = _machine(host)["environment"]
    if not only_forwards:
        sys.exit(subprocess.call(["bash", "-c", " ".join(command)], env=environment))
    near, address, far = re.fullmatch(r"(\d+):(127\.0\.0\.\d+):(\d+)", forwarding).groups()
    listener = socket.create_server(("127.0.0.1", int(near)))
    if in_background and os.fork():
        return
    while True:
        client, _ = listener.accept()
        try:
            server = socket.create_connection((address, int(far)))
        except ConnectionRefusedError:
            client.close()
            continue
        for ends in (client, server), (server, client):
            threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@kubectl.command()
@click.option("-f", "--filename", type=click.File(), required=True)
def apply(filename):
    policy = msgspec.convert(yaml.safe_load(filename), NetworkPolicy)
    _home("policy.json").write_bytes(msgspec.json.encode(policy))


COMMANDS = {"sky": sky, "ssh": ssh, "kubectl": kubectl}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](sys.argv[2:], prog_name=sys.argv[1])
