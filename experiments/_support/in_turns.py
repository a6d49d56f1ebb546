"""Times cumulon in turns with a peer."""

import statistics
import time
from collections.abc import Callable
from typing import Any

PAUSE_SECONDS = 0.15
"""BLAS and OpenMP threads spin for a while after their work, which would slow the next turn."""


def in_turns(
    by_peer: Callable[[], Any],
    by_cumulon: Callable[[], Any],
    error: Callable[[Any, Any], float] | None,
    repeats: int,
    after: Callable[[Any], object] = id,
) -> dict[str, Any]:
    """`error` takes cumulon's result and then the peer's. `after` takes each, and is not timed."""
    seconds: dict[str, list[float]] = {"peer": [], "cumulon": []}
    for _ in range(repeats):
        results = {}
        for name, action in (("peer", by_peer), ("cumulon", by_cumulon)):
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            results[name] = action()
            seconds[name].append(round(time.perf_counter() - started, 4))
            after(results[name])
    peer, cumulon = map(statistics.median, seconds.values())
    return {
        "ratio": round(cumulon / peer, 3),
        "first_run_ratio": round(seconds["cumulon"][0] / peer, 3),
        "peer_seconds": peer,
        "cumulon_seconds": cumulon,
        "error": error and error(results["cumulon"], results["peer"]),
        "runs": seconds,
    }
