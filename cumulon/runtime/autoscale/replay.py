"""`Replay`: a market's history, to play against a local cluster."""

from dataclasses import KW_ONLY, dataclass

from cumulon.optimizer.durations import Duration, optional_hours
from cumulon.optimizer.markets.histories import read_history
from cumulon.optimizer.markets.histories.evidence import Histories
from cumulon.optimizer.markets.histories.folders import Paths, as_paths
from cumulon.optimizer.markets.joint_recording import JointRecording
from cumulon.optimizer.markets.market import NO_BID
from cumulon.optimizer.markets.recording import Recording
from cumulon.plans.plan import Plan
from cumulon.tiles.caching import cached_property
from cumulon.tiles.errors import BadValueError, real_number
from cumulon.tiles.units import format_hours

AN_HOUR_A_SECOND = 3600


@dataclass(frozen=True)
class Replay:
    """Kills and starts a `LocalCluster`'s transient nodes as a history would have.

    Parameters
    ----------
    history : path or list of paths
        A history of spot prices or availability. A folder, several files, or a file with several
        zones or types gives several pools.
    speed : float, optional
        The history's seconds to one real second. By default 1 with a plan, and 3600 without.
    start : str or timedelta, optional
        How far into the history the run begins, such as "48h".
    series : str, optional
        Only these types, zones or product of the history, with commas between.
    bid : float, optional
        In dollars an hour. By default the plan's; without a plan, a price spike takes the nodes.
    deadline : str or timedelta, optional
        In the history's time. By default the plan's.

    Examples
    --------
    >>> rows = ["time,nodes", "2026-01-01,2", "2026-01-02,0", "2026-01-03,2"]
    >>> np.savetxt("nodes.csv", rows, "%s")
    >>> cm.Replay("nodes.csv", speed=600, start="12h").start_hours
    12.0
    """

    history: Paths
    _: KW_ONLY
    speed: float | None = None
    start: Duration | None = None
    series: str | None = None
    bid: float | None = None
    deadline: Duration | None = None

    def __post_init__(self) -> None:
        real_number("the replay's speed", self.speed_for(None), 1e-3, 1e7)
        real_number("the bid", self.bid or 0, 0)
        optional_hours("the deadline", self.deadline)
        if self.start_hours >= (end_hours := self.histories.end_hours):
            raise BadValueError(
                f"the replay starts at {format_hours(self.start_hours)}, but the history "
                f"{','.join(map(str, as_paths(self.history)))} covers only "
                f"{format_hours(end_hours)}"
            )

    @cached_property
    def histories(self) -> Histories:
        return read_history(self.history, self.series)

    @cached_property
    def joint(self) -> JointRecording:
        return JointRecording(self.histories)

    @property
    def start_hours(self) -> float:
        return optional_hours("the replay's start", self.start, may_be_zero=True) or 0.0

    def speed_for(self, plan: Plan | None) -> float:
        """A plan's times and costs hold only at real speed."""
        return (1 if plan else AN_HOUR_A_SECOND) if self.speed is None else self.speed

    def deadline_hours(self, plan: Plan | None) -> float | None:
        return (
            optional_hours("the deadline", self.deadline) or (plan and plan.deadline_hours) or None
        )

    def bid_for(self, plan: Plan | None, pool: Recording) -> float:
        bids = self.bid, plan.bid if plan else None, NO_BID if pool.has_capacity else None
        return next((bid for bid in bids if bid is not None), pool.spike_price)
