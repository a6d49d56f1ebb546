"""What a run rents: machine types, their speed to a bucket, and pools of nodes of one type."""

import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from cumulon.plans.disks import (
    HEAD_DISK_GB,
    MAX_TILE_DISK_BYTES,
    MIB,
    USUAL_DISK_BYTES_PER_SECOND,
    USUAL_TILE_DISK_BYTES,
)
from cumulon.tiles.errors import BadValueError, real_number, whole_number
from cumulon.tiles.io.files import PathLike, read_document, write_document

FORMAT_VERSION = 2
MAX_TASK_SPREAD = 0.3
_OPTIONAL_FLOAT = float | None
_KERNEL_RATES = ("flops_per_second", "elements_per_second", "sparse_flops_per_second")

Role = Literal["primary", "transient"]


class ClusterSize(NamedTuple):
    """The two counts that the time model and the runtime need."""

    primary: int
    transient: int

    @property
    def nodes(self) -> int:
        return self.primary + self.transient


@dataclass(frozen=True)
class BucketSpeed:
    """How fast one node reads and writes a bucket. The defaults are for S3 in the same region."""

    node_bytes_per_second: float
    """With as many requests at once as help."""
    connection_bytes_per_second: float = 85e6
    latency_seconds: float = 0.03
    """From a request to its first byte."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            real_number(f"the bucket's {name}", value, int(name.endswith("per_second")))

    def request_seconds(self, nbytes: Any) -> Any:
        """For one request on its own, or for each in an array."""
        rate = min(self.connection_bytes_per_second, self.node_bytes_per_second)
        return self.latency_seconds + nbytes / rate


@dataclass(frozen=True)
class KernelCosts:
    """What kernels spend on one element, in passes through main memory. The defaults are those of
    a Xeon with AVX-512."""

    cached_passes: float = 0.6
    """A pass over a tile that fits in the cache."""
    packing_passes: float = 2.5
    """BLAS's copy of an operand, which slows thin products."""
    exp_passes: float = 1.5
    """`exp`, which stands for all vectorised functions."""
    scalar_passes: float = 2.1
    """An operation in a loop that is not vectorised. A normal random number takes 22."""
    scattered_passes: float = 2.0
    """A fetch from anywhere in a tile that is larger than the cache, in a sparse product."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            real_number(f"the kernels' {name}", value, 0)


@dataclass(frozen=True)
class Machine:
    """One node's profile. Rates are for the whole node, with all slots busy.

    The parameters are the keys of a profile file, which docs/formats.md lists. `cm.calibrate`
    measures them. A slot runs one task at a time.

    Examples
    --------
    >>> rates = 1e11, 4e9, 4e10, 1e9, 1e9, 1e9
    >>> machine = cm.Machine("mine", "Guessed.", 0.40, 8, 16e9, *rates, 0.02, 0.001)
    >>> machine.save("mine.json")
    >>> cm.Machine.load("mine.json") == machine
    True
    """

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
    sparse_flops_per_second: float | None = None
    """In products with a sparse side. By default, twice `elements_per_second`."""
    disk_bytes: float | None = None
    """For tiles. By default, up to the largest disk that a run can rent."""
    disk_bytes_per_second: float | None = None
    """For tiles that do not fit in memory. By default, the store's rate covers that."""
    task_spread: float = 0.0
    """The standard deviation of a task's time, over its mean."""
    is_measured: bool = False
    price_is_assumed: bool = False
    spot_price: float | None = None
    """For markets that give none."""
    bucket: BucketSpeed | None = None
    """By default S3's, at the speed of the node's network."""
    max_disk_bytes_per_second: float | None = None
    """The fastest disk that can be rented for it. None if the disk's speed is not a choice."""
    price_region: str | None = None
    """Where its prices hold, if they come from the built-in catalogue."""
    vcpus: int | None = None
    """What a quota counts, whatever the slots. By default, one for each slot."""
    system_bytes: float = 0.0
    """Of `memory_bytes`, what tiles must leave to the system and to other processes."""
    kernel_costs: KernelCosts | None = None
    """Without them, every step of a job counts as one pass, as on the paper's machine."""
    mirror_bytes_per_second: float | None = None
    """For the second copy that one of several primary nodes makes of its results. By default, the
    store's rate covers that."""

    def __post_init__(self) -> None:
        whole_number("slots", self.slots, 1)
        real_number("system_bytes", self.system_bytes, 0)
        real_number("task_spread", self.task_spread, 0, MAX_TASK_SPREAD)
        for field in fields(self):
            is_given = field.type == _OPTIONAL_FLOAT and getattr(self, field.name) is not None
            if is_given or (field.type is float and field.default is MISSING):
                value = real_number(field.name, getattr(self, field.name))
                if value <= 0:
                    raise BadValueError(f"{field.name} must be above 0, not {value:g}")

    @property
    def sparse_rate(self) -> float:
        """`sparse_flops_per_second`, or its default."""
        return self.sparse_flops_per_second or 2 * self.elements_per_second

    @property
    def bucket_speed(self) -> BucketSpeed:
        """`bucket`, or its default."""
        return self.bucket or BucketSpeed(self.network_bytes_per_second)

    @property
    def task_memory_bytes(self) -> float:
        """The most that one task may hold."""
        return 0.5 * self.memory_bytes / self.slots

    @property
    def store_memory_bytes(self) -> float:
        """What tiles get even if every task is as large as it may be."""
        return 0.25 * self.memory_bytes

    def tile_memory_bytes(self, working_bytes: float | None) -> float:
        """What tiles get while tasks and transfers take so much, if that is known. Tiles beyond it
        go to disk."""
        if working_bytes is None:
            return self.store_memory_bytes
        # For the libraries' buffers, tiles on their way to peers, and the books on each tile.
        margin_bytes = min(self.memory_bytes / 16, 2**30) + self.memory_bytes / 100
        left_bytes = self.memory_bytes - self.system_bytes - margin_bytes - working_bytes
        return max(left_bytes, self.store_memory_bytes)

    @property
    def store_bytes(self) -> float:
        return self.store_memory_bytes + (self.disk_bytes or MAX_TILE_DISK_BYTES)

    @property
    def input_disk_bytes(self) -> float:
        """For tiles of an input that could be read again from the bucket. A disk that is slower
        than the bucket is no place for them."""
        if (self.disk_bytes_per_second or math.inf) < self.bucket_speed.node_bytes_per_second:
            return 0
        return self.disk_bytes or USUAL_TILE_DISK_BYTES

    @property
    def disk_mib_per_second(self) -> int:
        """The throughput to rent its disk with."""
        chosen = self.max_disk_bytes_per_second and self.disk_bytes_per_second
        return round(max(chosen or 0, USUAL_DISK_BYTES_PER_SECOND) / MIB)

    @property
    def provenance(self) -> str:
        return "measured" if self.is_measured else "estimated"

    def with_slots(self, slots: int) -> "Machine":
        """With some cores idle, so that each task has more memory."""
        rates = {name: getattr(self, name) for name in _KERNEL_RATES}
        share = slots / self.slots
        scaled = {name: rate * share for name, rate in rates.items() if rate}
        vcpus = self.vcpus if slots == self.slots else self.vcpus or self.slots
        return replace(self, slots=slots, vcpus=vcpus, **scaled)

    def slowed(self, ratio: float) -> "Machine":
        """Everything takes `ratio` times as long."""
        bucket = replace(self.bucket_speed, **_slowed(self.bucket_speed, ratio))
        return replace(self, **_slowed(self, ratio), bucket=bucket)

    @classmethod
    def load(cls, path: PathLike) -> "Machine":
        """Read the profile in the JSON file at `path`."""
        return read_document(path, "machine profile", FORMAT_VERSION, cls)

    def save(self, path: PathLike) -> None:
        """Write the profile to `path`, as JSON."""
        write_document(path, "machine profile", FORMAT_VERSION, self)


def _slowed(figures: Machine | BucketSpeed, ratio: float) -> dict[str, Any]:
    values = {field.name: getattr(figures, field.name) for field in fields(figures)}
    rates = {n: value / ratio for n, value in values.items() if n.endswith("per_second") and value}
    return rates | {n: value * ratio for n, value in values.items() if n.endswith("_seconds")}


HEAD_MACHINE = Machine(
    name="t3.small",
    description="It runs no task, so only its price matters: that of AWS's us-east-1 in mid-2026.",
    on_demand_price=0.0208,
    slots=2,
    memory_bytes=2 * 2**30,
    flops_per_second=6e9,
    elements_per_second=2e8,
    store_bytes_per_second=2e9,
    network_bytes_per_second=16e6,
    egress_bytes_per_second=16e6,
    ingress_bytes_per_second=16e6,
    task_seconds=0.02,
    tile_seconds=0.0005,
)
ARM_HEAD_MACHINE = replace(HEAD_MACHINE, name="t4g.small", on_demand_price=0.0168)
"""The head has the nodes' architecture, so that their image serves."""
_GRAVITON = re.compile(r"(a1|[a-z]+\dg[a-z]*)\.", re.IGNORECASE)


@dataclass(frozen=True)
class NodePool:
    """Nodes that are rented alike."""

    role: Role
    machine: Machine
    count: int
    is_spot: bool = False
    bid: float | None = None
    """The most to pay for a spot node, in dollars an hour. None sets no limit of our own."""
    zone: str | None = None
    """None until a cloud has been asked where the nodes can run."""
    disk_gb: int | None = None
    """By default, that of the run's other nodes."""


class ClusterPools(NamedTuple):
    """The pools of one run."""

    primary: NodePool
    spot: NodePool
    reserve: NodePool
    """On-demand transient nodes, which a run adds only if it would otherwise be late."""

    @classmethod
    def of(
        cls,
        machines: Sequence[Machine],
        size: ClusterSize,
        bid: float | None = None,
        reserve: int = 0,
    ) -> "ClusterPools":
        """The first machine is the primary nodes', and the last is the transient nodes'."""
        return cls(
            NodePool("primary", machines[0], size.primary),
            NodePool("transient", machines[-1], size.transient, is_spot=True, bid=bid),
            NodePool("transient", machines[-1], reserve if size.transient else 0),
        )

    @property
    def size(self) -> ClusterSize:
        return ClusterSize(self.primary.count, self.spot.count)

    @property
    def head(self) -> NodePool:
        """The on-demand machine that holds the scheduler, and no tiles. Its count is 0 where a
        primary node holds the scheduler."""
        count, zone = int(not self.primary.count), self.primary.zone
        machine = ARM_HEAD_MACHINE if _GRAVITON.match(self.spot.machine.name) else HEAD_MACHINE
        return NodePool("primary", machine, count, zone=zone, disk_gb=HEAD_DISK_GB)

    @property
    def steady(self) -> NodePool:
        """What is held from start to end: the primary nodes, or else the head."""
        return self.primary if self.primary.count else self.head

    @property
    def machines(self) -> tuple[Machine, ...]:
        """Each once, the primary nodes' first."""
        return tuple(dict.fromkeys(pool.machine for pool in self))

    def in_zone(self, zone: str) -> "ClusterPools":
        return ClusterPools(*(replace(pool, zone=zone) for pool in self))
