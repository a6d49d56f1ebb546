"""The time that the real coordinator takes, with a thousand simulated nodes."""

import time
from typing import Any

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.protocol import Command, Compute, Delivered, Finished, ListTiles
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.grid import Tiling
from experiments._support.common import experiment
from tests.support.simulator import Simulator


def _drive(program: cm.Program, size: ClusterSize, tile: int, hit_at: float) -> dict[str, Any]:
    splitter = Splitter(program.template, C1_MEDIUM)
    template, split = program.template, Split(1, min(size.transient // 5, 200), 10)
    layout = Layout(template, Tiling.fixed(template.lengths, tile), (split,) * len(template.jobs))
    cluster = Simulator(*size, C1_MEDIUM.slots, arithmetic=False)
    coordinator = Coordinator(layout, cluster.nodes, splitter, CoordinatorConfig())
    events = tasks = 0
    seconds = recovery_seconds = 0.0
    surveys: set[int] = set()
    commands: list[Command] = coordinator.start()
    while not coordinator.done:
        for command in commands:
            cluster.send(command)
            tasks += isinstance(command.work, Compute)
            surveys |= {command.attempt} if isinstance(command.work, ListTiles) else set()
        if coordinator.progress >= hit_at:
            cluster.kill_transient_nodes()
        event = cluster.next_event()
        assert not isinstance(event, Delivered)
        started = time.perf_counter()
        commands = coordinator.handle(event, cluster.now())
        taken = time.perf_counter() - started
        events, seconds = events + 1, seconds + taken
        recovery_seconds += taken * (isinstance(event, Finished) and event.attempt in surveys)
    return {
        "tiles": sum(
            layout.extent(m)[0] * layout.parts(m) for m in range(len(layout.template.matrices))
        ),
        "tasks": tasks,
        "events": events,
        "microseconds_an_event": round(1e6 * seconds / events, 1),
        "recovery_planning_seconds": round(recovery_seconds, 3),
        "tiles_recomputed": coordinator.counts.tiles_recomputed,
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """The paper's RSVD-1 on 3 + 1,000 nodes, with 2,000 tasks a job. Then in over a million
    tiles, losing all transient nodes at 60%. Planning is from the first survey to the first repair.
    """
    size = ClusterSize(3, 20 if quick else 1000)
    return {
        "kind": "simulated nodes, measured coordinator",
        "calm": _drive(paper_rsvd_1(), size, 512, hit_at=2),
        "hit": _drive(paper_rsvd_1(), size, 2048 if quick else 110, hit_at=0.6),
    }


if __name__ == "__main__":
    main()
