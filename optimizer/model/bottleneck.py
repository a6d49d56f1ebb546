"""What limits a workload: the resource that shortens it most when it is doubled."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cumulon.optimizer.model.timing import time_layout
from cumulon.optimizer.model.workload import Workload
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.splitter import Splitter

_NETWORK = "network_bytes_per_second", "egress_bytes_per_second", "ingress_bytes_per_second"
_DISK = "disk_bytes_per_second", "max_disk_bytes_per_second"


class Bottleneck(NamedTuple):
    resource: str
    saved_share: float
    """Of the time at work, with twice as much of it."""


def find_bottleneck(workload: Workload, splitter: Splitter) -> Bottleneck:
    def hours(change: Callable[[Machine], Machine]) -> float:
        # A bucket's speed follows the network's by default, and here must not.
        primary, transient = (change(replace(m, bucket=m.bucket_speed)) for m in workload.machines)
        changed = Splitter(
            splitter.template, primary, False, transient, splitter.policy, splitter.moves_files
        )
        timed = changed.measure(workload.layout, workload.size)
        return time_layout(changed, timed, workload.size).unsynced_hours

    usual_hours = hours(lambda machine: machine)
    shares = {name: 1 - hours(change) / usual_hours for name, change in _DOUBLED.items()}
    machine = workload.machines[-1]
    if machine.slots < (machine.vcpus or 0):
        # Cores are idle for want of memory, and twice as much would put them to work.
        shares["memory"] = max(shares["memory"], shares.pop("cpu"))
    return Bottleneck(*max(shares.items(), key=lambda pair: pair[1]))


def _doubled(machine: Machine, *names: str) -> Machine:
    return replace(machine, **{n: 2 * value for n in names if (value := getattr(machine, n))})


def _faster_cpu(machine: Machine) -> Machine:
    others = {name: getattr(machine, name) for name in (*_NETWORK, *_DISK, "bucket")}
    return replace(machine.slowed(1 / 2), **others)


_DOUBLED: dict[str, Callable[[Machine], Machine]] = {
    "cpu": _faster_cpu,
    "memory": lambda machine: _doubled(machine, "memory_bytes"),
    "disk": lambda machine: _doubled(machine, *_DISK),
    "network": lambda machine: _doubled(machine, *_NETWORK),
    "store": lambda machine: replace(machine, bucket=machine.slowed(1 / 2).bucket),
}
