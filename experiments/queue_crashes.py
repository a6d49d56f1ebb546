"""Kills the queue's server at every step. Every accepted job must still finish, once."""

import random
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from experiments._support.common import experiment
from tests.support.queue_crashes import survive

STEPS = ["Engine.submit", "ManagedCluster.launch", "ManagedCluster.end"]
STEPS += [f"Records.{step}" for step in ("add_cluster", "begin_attempt", "end_attempt", "recover")]


@experiment
def main(quick: bool) -> dict[str, Any]:
    """On SQLite: before and after each step that the server records, and at random times."""
    rng = random.Random(0)
    moments = [f"{when} {step}" for step in STEPS for when in ("before", "after")]
    moments += [f"{rng.uniform(0, 5):.2f}" for _ in range(26)]
    rng.shuffle(moments)
    found: Counter[str] = Counter()
    for first in range(0, 2 if quick else len(moments), 2):
        with TemporaryDirectory() as name:
            found += survive(Path(name), None, moments[first : first + 2], jobs=5)
    return {"kind": "measured", **{name: int(count) for name, count in found.items()}}


if __name__ == "__main__":
    main()
