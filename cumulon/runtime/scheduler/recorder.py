"""Fills a timeline by looking at the coordinator after each event."""

from collections.abc import Mapping

from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.timeline import Activity, NodeCount, Timeline

SETBACKS = Activity.SURVEY, Activity.WAIT, Activity.RECOVERY


class Recorder:
    """Its work for one event grows neither with the nodes nor with the iterations."""

    def __init__(self, timeline: Timeline, is_resumed: bool) -> None:
        """For one coordinator. A run that starts again has a new one, and the same timeline."""
        self._timeline, self._is_resumed = timeline, is_resumed
        self._doing, self._since = (Activity.START, 0), timeline.seconds
        self._uploading_since: float | None = None
        self._batch: Mapping[int, float] | None = None
        self._nodes: tuple[int, int, int] | None = None
        self._hits = self._tiles_recomputed = 0
        self._flops = self._flops_recomputed = 0.0

    def record(self, coordinator: Coordinator, now: float, reserve: int = 0) -> None:
        """`now` counts from the run's start. `reserve` of the transient nodes are on demand."""
        timeline, doing = self._timeline, coordinator.activity
        timeline.seconds = now
        if (batch := coordinator.stopwatch.last_batch) is not self._batch:
            for job, share in (batch or {}).items():
                timeline.add_span(Activity.JOB, job, self._since, now, share)
            self._batch, self._since = batch, now
        if doing != self._doing or coordinator.done:
            self._end_span(coordinator, now)
            self._doing, self._since = doing, now
        if coordinator.is_uploading != (self._uploading_since is not None):
            if self._uploading_since is not None:
                timeline.add_span(Activity.BACKGROUND_SYNC, 0, self._uploading_since, now)
            self._uploading_since = now if self._uploading_since is None else None
        if coordinator.counts.hits > self._hits:
            self._hits = coordinator.counts.hits
            timeline.add_loss(now)
        primary, transient = coordinator.size
        reserve = min(reserve, transient)
        if (nodes := (primary, transient - reserve, reserve)) != self._nodes:
            if self._nodes and self._hits:
                timeline.losses[-1].nodes += max(sum(self._nodes) - sum(nodes), 0)
            timeline.add_node_count(NodeCount(now, *nodes))
            self._nodes = nodes

    def stop(self, coordinator: Coordinator) -> None:
        """Ends the spans that are still under way, as they are if the run was stopped."""
        now = self._timeline.seconds
        self._end_span(coordinator, now)
        if self._uploading_since is not None:
            self._timeline.add_span(Activity.BACKGROUND_SYNC, 0, self._uploading_since, now)
        self._since, self._uploading_since = now, None

    def _end_span(self, coordinator: Coordinator, now: float) -> None:
        timeline, counts, (activity, job) = self._timeline, coordinator.counts, self._doing
        flops, stop = counts.flops_on_primary + counts.flops_on_transient, now
        if activity is Activity.RECOVERY and not self._hits:
            activity = Activity.CATCH_UP if self._is_resumed else Activity.LOAD
        elif activity is Activity.RECOVERY and job and flops > self._flops:
            # A recovery also finishes the job that was hit, and that part is not done twice.
            share = (counts.flops_recomputed - self._flops_recomputed) / (flops - self._flops)
            stop = self._since + min(share, 1) * (now - self._since)
            timeline.add_span(Activity.JOB, job, stop, now)
        timeline.add_span(activity, job, self._since, stop)
        if self._hits:
            loss = timeline.losses[-1]
            loss.tiles_recomputed += counts.tiles_recomputed - self._tiles_recomputed
            if activity in SETBACKS or activity is Activity.BATCH:
                loss.seconds += stop - self._since
        self._flops, self._flops_recomputed = flops, counts.flops_recomputed
        self._tiles_recomputed = counts.tiles_recomputed
