"""The tasks that each kind of stage is made of."""

from cumulon.plans.physical.run_history import RunHistory
from cumulon.runtime.protocol import ListTiles
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.stages import Kind, Stage
from cumulon.runtime.scheduler.tasks import Task, TaskMaker


def tasks_of(stage: Stage, maker: TaskMaker, orders: CoordinatorConfig) -> list[Task]:
    instances = stage.instances
    if stage.kind is Kind.JOB and len(instances) > 1:
        return [maker.run_of_jobs(instances)]
    if stage.makes_tiles:
        return [task for m in instances for task in maker.make(m, maker.run.all_tiles(m))]
    if stage.kind is Kind.DELIVER and orders.sinks is None:
        return [Task(address, lambda _: ListTiles()) for address in maker.primaries]
    if stage.kind is Kind.DELIVER:
        return deliveries(maker, orders)
    if stage.kind is Kind.JUDGE:
        return maker.judge(instances[0])
    if stage.kind is Kind.CLOSING_SYNC or maker.has_transient_nodes:
        is_closing = stage.kind is Kind.CLOSING_SYNC
        direct = _direct_outputs(maker.run.history, orders) if is_closing else ()
        return [task for m in instances for task in maker.sync(m, only_parts=m in direct)]
    return []


def deliveries(maker: TaskMaker, orders: CoordinatorConfig, only: int | None = None) -> list[Task]:
    """All of them, or those of `only` that go to the driver."""
    tasks, sinks, history = [], orders.sinks, maker.run.history
    for name, matrix in history.template.outputs.items():
        instance = history.bound[matrix]
        if sinks is None or only not in (None, instance):
            continue
        if name not in sinks:
            tasks += maker.collect(instance, instance in _direct_outputs(history, orders))
        elif only is None:
            tasks += maker.write(instance, sinks[name])
    return tasks


def _direct_outputs(history: RunHistory, orders: CoordinatorConfig) -> set[int]:
    """Those that the driver takes from whichever node holds them. A plan prices the way through
    the primary store instead, which frees the transient nodes sooner on a slow line."""
    sinks, outputs, bound = orders.sinks, history.template.outputs, history.bound
    if sinks is None or orders.as_priced:
        return set()
    return {bound[m] for m in outputs.values()} - {bound[outputs[name]] for name in sinks}
