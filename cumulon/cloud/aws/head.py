"""The small machine that holds the scheduler, and a detached driver, when no primary node does.

It is of a burstable type. Such a type has no CPU credits at its launch, so it runs in EC2's
unlimited mode, where it is never throttled and pays for CPU time above a baseline.
"""

from dataclasses import dataclass, replace

from cumulon.optimizer.usage import AWS_PRICES, hourly_bill
from cumulon.plans.disks import GB, HEAD_DISK_GB
from cumulon.plans.resources import ARM_HEAD_MACHINE, HEAD_MACHINE, Machine, NodePool
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.units import format_bytes

RESERVED_BYTES = 1.25 * 2**30
"""For the system, the scheduler and a driver that holds no data."""
_FAMILIES = {
    "x86_64": ("t3", HEAD_MACHINE.on_demand_price, 0.05),
    "arm64": ("t4g", ARM_HEAD_MACHINE.on_demand_price, 0.04),
}
"""In us-east-1: the price of the small size, and that of a vCPU-hour above the baseline."""
_SIZES = (
    ("small", 2, 0.2),
    ("medium", 2, 0.2),
    ("large", 2, 0.3),
    ("xlarge", 4, 0.4),
    ("2xlarge", 8, 0.4),
)
"""With their vCPUs, and the baseline of each. Memory and price double from one to the next."""


@dataclass(frozen=True)
class Head:
    machine: Machine
    baseline_share: float
    vcpu_hour_price: float
    disk_gb: int = HEAD_DISK_GB

    @property
    def pool(self) -> NodePool:
        return NodePool("primary", self.machine, 1, disk_gb=self.disk_gb)

    @property
    def least_hourly_cost(self) -> float:
        return float(hourly_bill([self.pool], AWS_PRICES).total)

    @property
    def highest_hourly_cost(self) -> float:
        return self.least_hourly_cost + self.cpu_cost(1, self.machine.slots)

    def cpu_cost(self, hours: float, busy_vcpu_hours: float) -> float:
        """For CPU time above the baseline, on top of the machine's price."""
        vcpu_hours = self.machine.slots * hours
        surplus = max(min(busy_vcpu_hours, vcpu_hours) - self.baseline_share * vcpu_hours, 0)
        return surplus * self.vcpu_hour_price


def choose_head(architecture: str, head_bytes: float) -> Head:
    """It has the nodes' architecture, so their image serves. `head_bytes` is the data that a
    detached driver holds, or that the scheduler passes on."""
    family, price, vcpu_hour_price = _FAMILIES[architecture]
    # Outputs may wait there as text, which is larger.
    disk_gb = HEAD_DISK_GB + int(4 * head_bytes // GB)
    for doublings, (size, vcpus, baseline_share) in enumerate(_SIZES):
        memory_bytes = HEAD_MACHINE.memory_bytes * 2**doublings
        if memory_bytes >= RESERVED_BYTES + head_bytes:
            machine = replace(
                HEAD_MACHINE,
                name=f"{family}.{size}",
                on_demand_price=price * 2**doublings,
                slots=vcpus,
                memory_bytes=memory_bytes,
            )
            return Head(machine, baseline_share, vcpu_hour_price, disk_gb)
    raise TooLargeError(
        f"a detached driver would need {format_bytes(head_bytes)} for the outputs that it "
        "assembles, which no head machine has. Choose a --format that the nodes write, such as "
        "parquet, or take a primary node"
    )


def busy_cpu_seconds() -> float:
    """Of all vCPUs since this machine started. It runs in the scheduler."""
    import psutil

    times = psutil.cpu_times()._asdict()
    return sum(times.get(name, 0.0) for name in ("user", "nice", "system", "irq", "softirq"))
