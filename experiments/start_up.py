"""How long cumulon takes to start, beside NumPy."""

import statistics
import subprocess
import sys
import time
from typing import Any

from experiments._support.common import experiment

ON_A_CLUSTER = """
import cumulon as cm
with cm.LocalCluster(primary=1, transient=1) as cluster:
    cm.ones((2, 3)).sum(axis=1).compute(cluster)
"""
COMMANDS = {
    "import numpy": ["-c", "import numpy"],
    "import cumulon": ["-c", "import cumulon"],
    "cumulon --help": ["-m", "cumulon", "--help"],
    "first matrix": ["-c", "import cumulon as cm; cm.ones(3)"],
    "first result on a cluster": ["-c", ON_A_CLUSTER],
}


def _seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Medians of 11 new processes each, taken in turns."""
    rounds = [list(map(_seconds, COMMANDS.values())) for _ in range(1 if quick else 11)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    return {"kind": "measured"} | {
        name: {"seconds": round(seconds, 3), "ratio": round(seconds / medians[0], 2)}
        for name, seconds in zip(COMMANDS, medians, strict=True)
    }


if __name__ == "__main__":
    main()
