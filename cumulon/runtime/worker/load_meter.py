"""How much of a node's processors other processes take, and which of them takes most."""

import time
from collections import Counter

import psutil

HYPERVISOR = "hypervisor"
"""Takes a virtual machine's processors for its neighbours, or once its credits are spent."""


class LoadMeter:
    def __init__(self, slots: int, burst_level: float) -> None:
        """The cause of a load is looked up only from `burst_level` on."""
        self._burst_level = burst_level
        self._cores = psutil.cpu_count() or 1
        self._slots, self._own = min(slots, self._cores), psutil.Process()
        self._last = self._counters()
        self._by_process: dict[tuple[int, str], float] = {}

    def read(self) -> tuple[float, str | None]:
        """Since the last reading: the share of the slots that others took, and who took most."""
        before, self._last = self._last, self._counters()
        seconds, busy, stolen, own = (
            now - then for now, then in zip(self._last, before, strict=True)
        )
        others_cores = (busy + stolen - own) / max(seconds, 1e-9)
        level = min(max((others_cores + self._slots - self._cores) / self._slots, 0), 1)
        if level < self._burst_level:
            self._by_process = {}
            return level, None
        return level, HYPERVISOR if stolen > busy - own else self._busiest_process()

    def _counters(self) -> tuple[float, float, float, float]:
        times, own = psutil.cpu_times()._asdict(), self._own.cpu_times()
        busy = sum(times.get(kind, 0) for kind in ("user", "nice", "system", "irq", "softirq"))
        return time.monotonic(), busy, times.get("steal", 0), own.user + own.system

    def _busiest_process(self) -> str | None:
        """Listing processes is slow, so it is done only in a burst. The first gives None."""
        listed = (each.info for each in psutil.process_iter(["pid", "name", "cpu_times"]))
        before, self._by_process = (
            self._by_process,
            {
                (info["pid"], info["name"]): sum(info["cpu_times"][:2])
                for info in listed
                if info["cpu_times"] and info["pid"] != self._own.pid
            },
        )
        used: Counter[str] = Counter()
        for process, seconds in self._by_process.items() if before else ():
            used[process[1]] += round(1000 * (seconds - before.get(process, 0)))
        return next((name for name, _ in (+used).most_common(1)), None)
