"""The machine profiles that cumulon knows without measuring."""

from pathlib import Path
from typing import Any

from cumulon.plans.disks import USUAL_DISK_BYTES_PER_SECOND
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike, as_path

C1_MEDIUM = Machine(
    name="c1.medium",
    description=(
        "Set from the published figures of the Cümülön paper (VLDB 2015), not measured: the price "
        "and slots are the paper's, the arithmetic speed is fitted to its RSVD-1 baseline of "
        "$5.09, and the bandwidths and overheads are assumed."
    ),
    on_demand_price=0.145,
    slots=2,
    memory_bytes=1.7 * 2**30,
    flops_per_second=4.4722e9,
    elements_per_second=4e8,
    store_bytes_per_second=100e6,
    network_bytes_per_second=125e6,  # A 1 Gbit/s link.
    egress_bytes_per_second=125e6,
    ingress_bytes_per_second=125e6 / 3,  # The paper's store writes three copies.
    task_seconds=3.0,
    tile_seconds=0.005,
    disk_bytes=350e9,
)
VCPU_FLOPS_PER_SECOND = 15e9
"""Half a core with AVX2, in a large product."""
VCPU_NETWORK_BYTES_PER_SECOND = 30e6
ASSUMED_TASK_SPREAD = 0.05
ASSUMED_DOLLARS_PER_SLOT_HOUR = 0.05
STATED_PRICE = "The user has stated another on-demand price."
"""Ends the description of a profile whose price was overridden."""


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


PRESETS = {C1_MEDIUM.name: C1_MEDIUM} | {
    name.lower(): estimated_machine(
        name, f"The price is that of {region} in mid-2026.", (price, None), (8, gib * 2**30)
    )
    for name, region, price, gib in (
        ("c7i.2xlarge", "AWS's us-east-1", 0.357, 16),
        ("m7i.2xlarge", "AWS's us-east-1", 0.4032, 32),
        ("m7g.2xlarge", "AWS's us-east-1", 0.3264, 32),
        ("c3-highcpu-8", "Google Cloud's us-central1", 0.34021, 16),
        ("n2-standard-8", "Google Cloud's us-central1", 0.38847, 32),
        ("Standard_D8s_v5", "Azure's eastus", 0.384, 32),
    )
}


def local_machine(slots: int, memory_bytes: float) -> Machine:
    """A recent CPU with its store in memory. Good enough to choose splits, not to price them."""
    return Machine(
        name="this computer",
        description="Estimated.",
        on_demand_price=1.0,
        slots=slots,
        memory_bytes=memory_bytes,
        flops_per_second=slots * 50e9,
        elements_per_second=slots * 1e9,
        store_bytes_per_second=slots * 20e9,
        network_bytes_per_second=1e9,
        egress_bytes_per_second=1e9,
        ingress_bytes_per_second=1e9,
        task_seconds=0.01,
        tile_seconds=0.0002,
    )


def find_machine(machine: Machine | PathLike) -> Machine:
    """Take a profile, the name of a preset or the path of a saved profile."""
    if isinstance(machine, Machine):
        return machine
    path = as_path(machine, "machine")
    if str(path).lower() in PRESETS:
        return PRESETS[str(path).lower()]
    if not path.exists() and path == Path(path.name) and path.suffix != ".json":
        raise BadValueError(
            f"unknown machine {str(path)!r}: name a preset ({', '.join(PRESETS)}) or a profile file"
        )
    return Machine.load(path)
