"""`explain`: the jobs that a program compiles to, laid out for some cluster."""

from typing import Any

from cumulon.language.program import Program, compile_for
from cumulon.optimizer.catalog.presets import PRESETS, find_machine
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.reports.job_list import describe_layout
from cumulon.reports.text.plan_summaries import explanation
from cumulon.reports.text.terminal import as_text
from cumulon.runtime import host
from cumulon.runtime.preparation import choose_layout, cluster_size, find_plan
from cumulon.tiles.io.files import PathLike


def explain(
    program: Program,
    *,
    machine: Machine | PathLike | None = None,
    primary: int | None = None,
    transient: int | None = None,
    tile: int | None = None,
    plan: Plan | PathLike | None = None,
) -> str:
    """Jobs, splits, read factors, flops, memory a task and rewrites, as text.

    Splits are those of `plan`, or else the fastest for the given nodes; by default, for one
    primary node of this computer.
    """
    plan = find_plan(plan)
    size = cluster_size(primary, transient, plan)
    return as_text(explanation(explain_as_dict(program, machine, size, tile, plan)))


def explain_as_dict(
    program: Program,
    machine: Machine | PathLike | None,
    size: ClusterSize,
    tile: int | None,
    plan: Plan | None,
) -> dict[str, Any]:
    if machine is None and plan and plan.machine in PRESETS:
        machine = plan.machine
    profile = host.node_machine(size) if machine is None else find_machine(machine)
    template, plan = compile_for(program, plan)
    timed = choose_layout(template, profile, size, plan, tile)
    cluster = {"machine": profile.name, "slots": profile.slots, **size._asdict()}
    return {
        "cluster": cluster,
        **describe_layout(timed.layout, timed.task_bytes, plan.syncs if plan else ()),
    }
