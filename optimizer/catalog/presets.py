"""The machine profiles that cumulon knows without measuring."""

from pathlib import Path

from cumulon.optimizer.catalog.aws import aws_types, built_in_machine
from cumulon.optimizer.catalog.estimates import estimated_machine
from cumulon.optimizer.catalog.type_names import has_accelerator, is_burstable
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
ASSUMED_DOLLARS_PER_SLOT_HOUR = 0.05


_AWS = "c7i.2xlarge", "m7i.2xlarge", "m7g.2xlarge"
_OTHER_CLOUDS = (
    ("c3-highcpu-8", "Google Cloud's us-central1", 0.34021, 16),
    ("n2-standard-8", "Google Cloud's us-central1", 0.38847, 32),
    ("Standard_D8s_v5", "Azure's eastus", 0.384, 32),
)
PRESETS = {
    C1_MEDIUM.name: C1_MEDIUM,
    **{name: built_in_machine(name) for name in _AWS},
    **{
        name.lower(): estimated_machine(
            name, f"The price is that of {region} in mid-2026.", (price, None), (8, gib * 2**30)
        )
        for name, region, price, gib in _OTHER_CLOUDS
    },
}
"""These can be named beside a catalogue file too, which hides the other built-in types."""


def find_machine(machine: Machine | PathLike) -> Machine:
    """Take a profile, the name of a preset or of an AWS type, or the path of a saved profile."""
    if isinstance(machine, Machine):
        return machine
    path = as_path(machine, "machine")
    if str(path).lower() in PRESETS:
        return PRESETS[str(path).lower()]
    if str(path).lower() in aws_types() and not path.exists():
        return built_in_machine(str(path).lower())
    if not path.exists() and path == Path(path.name) and path.suffix != ".json":
        if is_burstable(str(path)) or has_accelerator(str(path)):
            raise BadValueError(
                f"{path} is burstable or has an accelerator, so the built-in catalogue does not "
                "offer it as a worker. Name another type, or a profile from cumulon calibrate"
            )
        raise BadValueError(
            f"unknown machine {str(path)!r}: name an AWS type such as {_AWS[0]}, a preset "
            f"({', '.join(name for name in PRESETS if name not in _AWS)}) or a profile file"
        )
    return Machine.load(path)
