"""The tasks that each kind of stage is made of."""

from cumulon.plans.physical.run_history import RunHistory
from cumulon.runtime.protocol import KeepSpare, ListTiles
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.saving.output_writes import OutputWrites
from cumulon.runtime.scheduler.stages import Stage, StageKind
from cumulon.runtime.scheduler.tasks.maker import TaskMaker
from cumulon.runtime.scheduler.tasks.task import Task, fixed


def tasks_of(
    stage: Stage, maker: TaskMaker, writes: OutputWrites, config: CoordinatorConfig
) -> list[Task]:
    instances = stage.instances
    if stage.kind is StageKind.LOAD:
        return maker.loads.load_whole(instances)
    if stage.makes_tiles:
        return [task for m in instances for task in maker.make(m, maker.run.all_tiles(m))]
    if stage.kind is StageKind.DELIVER and config.sinks is None:
        keep = KeepSpare(instances[0], maker.run.grid(instances[0]))
        return [
            Task(node, fixed(ListTiles() if node in maker.nodes.primaries else keep))
            for node in maker.nodes.slots
        ]
    if stage.kind is StageKind.DELIVER:
        return collections(maker, config) + writes.remaining(maker)
    if stage.kind is StageKind.READ_CONDITION:
        return maker.read_condition(instances[0])
    if config.policy.uses_bucket:
        # Uploads do the other syncs. A node that writes a file merges partial results itself.
        is_closing = stage.kind is StageKind.CLOSING_SYNC
        merged = _outputs_without_sinks(maker.run.history, config) if is_closing else ()
        return [task for m in merged for task in maker.sync(m, only_parts=True)]
    if stage.kind is StageKind.CLOSING_SYNC or maker.nodes.has_transient_nodes:
        is_closing = stage.kind is StageKind.CLOSING_SYNC
        direct = _direct_outputs(maker.run.history, config) if is_closing else ()
        made = maker.run.history.instances
        # A streamed output is in its file, or goes there from whichever node holds it.
        unsaved = (m for m in instances if writes.delivered(made[m].matrix) is None)
        return [task for m in unsaved for task in maker.sync(m, only_parts=m in direct)]
    return []


def collections(maker: TaskMaker, config: CoordinatorConfig, only: int | None = None) -> list[Task]:
    """The tasks that bring outputs to the driver: all of them, or the instance `only`."""
    tasks, sinks, history = [], config.sinks, maker.run.history
    for name, matrix in history.template.outputs.items():
        instance = history.bound[matrix]
        if sinks is not None and name not in sinks and only in (None, instance):
            tasks += maker.collect(instance, instance in _direct_outputs(history, config))
    return tasks


def _direct_outputs(history: RunHistory, config: CoordinatorConfig) -> set[int]:
    """The outputs that the driver takes from whichever node holds them.

    A plan prices a sync first instead, which frees the transient nodes sooner on a slow network.
    """
    sinks, outputs, bound = config.sinks, history.template.outputs, history.bound
    if config.policy.uses_bucket:
        return {bound[m] for m in outputs.values()}
    if sinks is None or config.as_priced:
        return set()
    return {bound[m] for m in outputs.values()} - {bound[outputs[name]] for name in sinks}


def _outputs_without_sinks(history: RunHistory, config: CoordinatorConfig) -> list[int]:
    outputs, sinks = history.template.outputs, config.sinks or {}
    return sorted({history.bound[m] for name, m in outputs.items() if name not in sinks})
