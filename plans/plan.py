"""The plan file: what to rent, where to sync, and the tiling that fixes the arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from cumulon.plans.disks import Storage
from cumulon.plans.html import MAX_DRAWN_JOBS, DrawnJob, facts_table, job_graph
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.provisioning import Provisioning, SpotPool
from cumulon.plans.resources import ClusterPools, ClusterSize, Machine
from cumulon.tiles.errors import BadValueError, real_number, whole_number
from cumulon.tiles.grid import Cuts, Tiling
from cumulon.tiles.io.files import PathLike, read_document, write_document
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_dollars, format_hours

FORMAT_VERSION = 2

SyncPeriods = Mapping[int, int]
"""For a job's number, after every how many of its runs it is synced."""


@dataclass(frozen=True)
class Forecast:
    """What the optimizer expected, in US dollars and hours."""

    cost: float
    cost_p95: float
    hours: float
    hours_p95: float
    store_requests: int = 0
    bytes_to_store: int = 0
    bytes_from_store: int = 0
    """All three are of a run without a hit, with its inputs and outputs in the bucket."""
    bill: dict[str, float] = field(default_factory=dict)
    """The items of `cost`. A plan of version 1 has none, and leaves out the start-up."""
    model_error: float = 0.0
    """What the figures allow for. A run keeps the same margin for its deadline."""

    def __post_init__(self) -> None:
        figures = vars(self) | self.bill
        for name in figures.keys() - {"bill"}:
            real_number(f"the forecast's {name}", figures[name], 0)


@dataclass(frozen=True)
class Plan:
    """How to run one program. It holds no path and no data.

    Its attributes are the keys of its file, which docs/formats.md lists. Pass it to `cm.run`.

    Examples
    --------
    >>> A = cm.placeholder((20_000, 20_000))
    >>> options = dict(machine="c1.medium", primary=3, max_transient=2, simulations=100)
    >>> advice = cm.optimize(cm.Program(B=A @ A), market="ec2-2014", one_bid=True, **options)
    >>> advice.plan.save("plan.json")
    >>> cm.Plan.load("plan.json") == advice.plan
    True
    """

    program: str
    """The template's summary, for people."""
    fingerprint: str
    machine: str
    primary: int
    transient: int
    bid: float | None
    syncs: tuple[int, ...]
    splits: tuple[Split, ...]
    cuts: dict[int, Cuts]
    sync_every: dict[int, int] = field(default_factory=dict)
    """For a sync in a loop: after every how many runs of its job. By default, after each."""
    densities: tuple[float | None, ...] = ()
    structure: str = ""
    transient_machine: str | None = None
    delay_hours: float = 0.0
    """From launch to the bid."""
    deadline_hours: float | None = None
    io_policy: str = DEFAULT_POLICY.io
    storage_primaries: bool = False
    profiles: tuple[Machine, ...] = ()
    """What it was priced with: the primary nodes' profile, then the transient nodes' if other."""
    provisioning: Provisioning | None = None
    """None if it bids only once."""
    forecast: Forecast | None = None
    start_up_hours: float = 0.0
    """The part of the deadline that it allows for the first nodes to start."""
    storage: Storage | None = None
    """None in a plan of version 1."""
    store: str = DEFAULT_POLICY.store
    """Where synced tiles are safe: on the primary "nodes", or in a "bucket"."""
    deadline_at: float | None = None
    """In seconds since 1970, if the deadline is a clock time. `deadline_hours` was then left."""
    least_hours: float = 0.0
    """With `deadline_at`: the time that a run needs to be sure of it."""
    pools: tuple[SpotPool, ...] = ()
    """Where to ask for spot nodes, the best first. By default, its own type in any zone."""
    pool_profiles: tuple[Machine, ...] = ()
    """Of the other types in `pools`. A node of one stands in for one of the plan's own type."""
    zones_are_assumed: bool = False
    """If so, the zones of `pools` stand for any, and a run starts in the cheapest."""
    only_zones: tuple[str, ...] = ()
    """If the user named the zones: a run on EC2 starts no machine in any other."""

    def __post_init__(self) -> None:
        whole_number("primary", self.primary, int(not self.policy.uses_bucket))
        whole_number("transient", self.transient, int(not self.primary))
        if self.bid is not None:
            real_number("bid", self.bid, 0)
        real_number("delay_hours", self.delay_hours, 0)
        real_number("deadline_hours", self.deadline_hours or 0, 0)
        real_number("deadline_at", self.deadline_at or 0, 0)
        real_number("least_hours", self.least_hours, 0)
        real_number("start_up_hours", self.start_up_hours, 0)
        for job in self.syncs:
            whole_number("a job number in syncs", job, 1, len(self.splits))
        for every in self.sync_every.values():
            whole_number("a count in sync_every", every, 1)
        for density in self.densities:
            real_number("a density", density or 0, 0, 1)
        for split in self.splits:
            whole_number("a split", min(split), 1)
        for length, cuts in self.cuts.items():
            rising = cuts == (0, 0) or all(a < b for a, b in pairwise(cuts))
            if len(cuts) < 2 or (cuts[0], cuts[-1]) != (0, length) or not rising:
                raise BadValueError(f"the cuts of length {length} do not rise from 0 to {length}")

    @classmethod
    def of(
        cls,
        layout: Layout,
        machine: str,
        size: tuple[int, int],
        bid: float | None,
        syncs: SyncPeriods,
        store: str = DEFAULT_POLICY.store,
    ) -> "Plan":
        template = layout.template
        return cls(
            template.summary(),
            template.fingerprint,
            machine,
            *size,
            bid,
            tuple(syncs),
            layout.splits,
            layout.tiling.cuts,
            {job: every for job, every in syncs.items() if every > 1},
            template.densities,
            template.structure,
            store=store,
        )

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        """Read the plan in the JSON file at `path`."""
        return read_document(path, "plan", FORMAT_VERSION, cls)

    def save(self, path: PathLike) -> None:
        """Write the plan to `path`, as JSON."""
        write_document(path, "plan", FORMAT_VERSION, self)

    @property
    def size(self) -> ClusterSize:
        return ClusterSize(self.primary, self.transient)

    @property
    def reserve(self) -> int:
        return self.provisioning.reserve if self.provisioning else 0

    @property
    def node_pools(self) -> ClusterPools | None:
        """What to rent. None if the plan was never priced, and so has no machine profiles."""
        if not self.profiles:
            return None
        return ClusterPools.of(self.profiles, self.size, self.bid, self.reserve)

    @property
    def policy(self) -> StorePolicy:
        return StorePolicy(self.io_policy, self.storage_primaries, self.store)

    def hours_to_deadline(self, started_at: float) -> float | None:
        """For a run that is commanded at that time, in seconds since 1970."""
        if self.deadline_at is None:
            return self.deadline_hours
        return max((self.deadline_at - started_at) / SECONDS_PER_HOUR, 1e-9)

    def require_time_left(self, now: float) -> None:
        """Refuse a run that starts too late to be sure of a deadline that is a clock time."""
        if self.deadline_at and (hours := self.hours_to_deadline(now) or 0) < self.least_hours:
            when = f"{datetime.fromtimestamp(self.deadline_at).astimezone():%Y-%m-%d %H:%M %Z}"
            fault = "has passed"
            if self.deadline_at > now:
                needed = format_hours(self.least_hours)
                fault = f"is {format_hours(hours)} away, and the run may need {needed}"
            raise BadValueError(f"the plan's deadline, {when}, {fault}. Plan again")

    @property
    def sync_periods(self) -> SyncPeriods:
        return {job: self.sync_every.get(job, 1) for job in self.syncs}

    def _repr_html_(self) -> str:
        spot = "None"
        if self.transient:
            spot = f"{self.transient} of {self.transient_machine or self.machine}"
        if self.bid is not None:
            spot += f", at {format_dollars(self.bid)}"
        facts = [
            ("Program", self.program),
            ("Primary nodes", f"{self.primary} of {self.machine}" if self.primary else "None"),
            ("Transient nodes", spot),
            ("Durable store", "A bucket" if self.policy.uses_bucket else "The primary nodes"),
        ]
        if forecast := self.forecast:
            expected = f"{format_dollars(forecast.cost)} and {format_hours(forecast.hours)}"
            facts.append(("Expected", expected))
        jobs = [
            DrawnJob(format_count(split.tasks, "task"), [], number in self.syncs)
            for number, split in enumerate(self.splits[:MAX_DRAWN_JOBS], 1)
        ]
        return f"<p><b>cumulon.Plan</b></p>{facts_table(facts)}{job_graph(jobs, len(self.splits))}"

    def has_jobs_of(self, template: Template) -> bool:
        """Whether the program compiled to the same jobs. Another program is an error."""
        if self.fingerprint != template.fingerprint:
            same_outside = self.program == template.summary()
            this = "differs in its operations" if same_outside else f"has ({template.summary()})"
            raise BadValueError(
                f"the plan was made for another program ({self.program}); this one {this}. "
                "Plan it again"
            )
        return self.structure in ("", template.structure)

    def layout(self, template: Template) -> Layout:
        tiling = Tiling(self.cuts)
        if sorted(self.cuts) != template.lengths or len(self.splits) != len(template.jobs):
            raise BadValueError("the plan is damaged: its cuts or splits do not cover the program")
        for job, split in zip(template.jobs, self.splits, strict=True):
            counts = job.tile_counts(tiling)
            if any(groups > count for groups, count in zip(split, counts, strict=True)):
                raise BadValueError(
                    f"the plan is damaged: job {job.number} cannot be split {list(split)}"
                )
        return Layout(template, tiling, self.splits)
