"""Tells a rented cluster what a run asks of the bucket and downloads, for its bill and limit."""

import time

from cumulon.runtime.cluster import Rented
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.recovery.rescue_order import tile_bytes_of
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.event_loop import Totals
from cumulon.tiles.io.traffic import Traffic


class BucketMeter:
    def __init__(
        self, cluster: Rented, totals: Totals, store: ObjectStore | None, check_seconds: float
    ) -> None:
        self._cluster, self._totals, self._reported = cluster, totals, totals.nodes
        self._reported_download = totals.downloaded_bytes
        self._reported_crossing = self._crossed_bytes
        self._check_seconds = check_seconds
        self._bills_storage, self._next_check = bool(store and store.folder.is_s3), 0.0

    def observe(self, coordinator: Coordinator) -> None:
        if self._bills_storage and (now := time.monotonic()) >= self._next_check:
            self._next_check, run = now + self._check_seconds, coordinator.unrolled
            counts = coordinator.stored_tile_counts.items()
            known = ((m, count) for m, count in counts if m < len(run.history.instances))
            self._cluster.meter_storage(sum(count * tile_bytes_of(run, m) for m, count in known))
        self._report_traffic()

    def close(self) -> None:
        self._report_traffic()
        self._cluster.meter_storage(0)

    @property
    def _crossed_bytes(self) -> int:
        """Without primary nodes, it is the driver's tiles, which pass the scheduler's machine."""
        totals = self._totals
        return totals.crossed_bytes if self._cluster.size.primary else totals.driver_bytes

    def _report_traffic(self) -> None:
        if (total := self._totals.nodes) != self._reported:
            new = (now - then for now, then in zip(total, self._reported, strict=True))
            self._cluster.meter_traffic(Traffic(*new))
            self._reported = total
        if nbytes := self._totals.downloaded_bytes - self._reported_download:
            self._cluster.meter_download(nbytes)
            self._reported_download += nbytes
        if nbytes := self._crossed_bytes - self._reported_crossing:
            self._cluster.meter_crossing(nbytes)
            self._reported_crossing += nbytes
