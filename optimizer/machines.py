"""What a machine type costs and how fast it is."""

from dataclasses import dataclass, fields
from pathlib import Path

from cumulon.tiles.errors import BadValueError, real_number, whole_number
from cumulon.tiles.files import PathLike, as_path, read_document, write_document

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Machine:
    """One node's profile. Rates are for the whole node, with all slots busy."""

    name: str
    description: str
    """Where the figures come from; reports repeat it."""
    on_demand_price: float
    """US dollars an hour."""
    slots: int
    memory_bytes: float
    flops_per_second: float
    """In matrix products."""
    elements_per_second: float
    """In element-wise passes."""
    store_bytes_per_second: float
    network_bytes_per_second: float
    egress_bytes_per_second: float
    """What a primary node sends when all transient nodes read from it."""
    ingress_bytes_per_second: float
    """What a primary node takes in during a sync."""
    task_seconds: float
    """To start and finish a task."""
    tile_seconds: float
    """To find and hand over a tile, whatever its size."""

    def __post_init__(self) -> None:
        whole_number("slots", self.slots, 1)
        for field in fields(self):
            if field.type is float:
                value = real_number(field.name, getattr(self, field.name))
                if value <= 0:
                    raise BadValueError(f"{field.name} must be above 0, not {value:g}")

    @property
    def task_memory_bytes(self) -> float:
        # The rest is for the process, the store and transfers.
        return 0.5 * self.memory_bytes / self.slots

    @property
    def store_memory_bytes(self) -> float:
        """Tiles beyond this go to disk."""
        return 0.25 * self.memory_bytes

    def save(self, path: PathLike) -> None:
        write_document(path, "machine profile", FORMAT_VERSION, self)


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
)
PRESETS = {C1_MEDIUM.name: C1_MEDIUM}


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
    return read_document(path, "machine profile", FORMAT_VERSION, Machine)
