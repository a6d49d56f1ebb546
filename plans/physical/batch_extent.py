"""How far a batch goes: a run of short jobs that the nodes get through without the driver."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cumulon.plans.lowering.template import LoopBlock
from cumulon.plans.physical.run_history import Cursor, Instance


class BatchExtent(NamedTuple):
    """The driver and every node walk it alike, so they agree on the number of each instance."""

    positions: range
    """In the script. The last is no `LoopStart`."""
    most_jobs: int
    most_runs: Mapping[int, int]
    """Of each job with a planned sync: its runs until that is due."""

    def walk(self, cursor: Cursor) -> Iterator[Instance | LoopBlock]:
        """The results to compute, and the ends of iterations, which the caller must decide."""
        jobs, runs = 0, Counter[int]()
        while cursor.position in self.positions and jobs < self.most_jobs:
            step = cursor.advance()
            assert step
            yield step
            if isinstance(step, Instance) and (job := step.job):
                jobs += 1
                runs[job.number] += 1
                if runs[job.number] == self.most_runs.get(job.number):
                    return
