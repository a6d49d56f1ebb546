"""A machine's speeds, guessed from its size."""

from typing import Any

from cumulon.plans.disks import USUAL_DISK_BYTES_PER_SECOND
from cumulon.plans.resources import Machine

VCPU_FLOPS_PER_SECOND = 15e9
"""Half a core with AVX2, in a large product."""
VCPU_NETWORK_BYTES_PER_SECOND = 30e6
ASSUMED_TASK_SPREAD = 0.05


def estimated_machine(
    name: str,
    source: str,
    prices: tuple[float, float | None],
    size: tuple[float, float],
    network_bytes_per_second: float | None = None,
    **known: Any,
) -> Machine:
    """From its on-demand and spot prices, and its vCPUs and bytes of memory. `known` has the
    fields that need no such guess."""
    vcpus, memory_bytes = size
    network = network_bytes_per_second or vcpus * VCPU_NETWORK_BYTES_PER_SECOND
    guessed: dict[str, Any] = {
        "name": name,
        "description": f"{source} Speeds are assumed for each vCPU, and the disk is rented to fit.",
        "on_demand_price": prices[0],
        "slots": max(1, int(vcpus)),
        "memory_bytes": memory_bytes,
        # The kernel's tables grow with the memory. The rest is for the node's processes.
        "system_bytes": memory_bytes / 40 + min(memory_bytes / 4, 1.5 * 2**30),
        "flops_per_second": vcpus * VCPU_FLOPS_PER_SECOND,
        "elements_per_second": vcpus * 5e8,
        "store_bytes_per_second": vcpus * 5e9,
        "network_bytes_per_second": network,
        "egress_bytes_per_second": network,
        "ingress_bytes_per_second": network / 2,  # Each tile gets a second copy.
        "task_seconds": 0.02,
        "tile_seconds": 0.0005,
        "disk_bytes_per_second": USUAL_DISK_BYTES_PER_SECOND,
        "task_spread": ASSUMED_TASK_SPREAD,
        "spot_price": prices[1],
    }
    return Machine(**guessed | known)
