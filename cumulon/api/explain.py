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
    """Describe the jobs that a program compiles to, without running it.

    The text gives each job's formula, tiles, split into tasks, read factors, flops and memory for
    a task, and then the rewrites that were applied.

    Parameters
    ----------
    program : Program
        Its inputs may be placeholders.
    machine : Machine, str or path, optional
        The nodes' profile, a preset's name or a profile file. By default it is the plan's preset,
        or else this computer.
    primary, transient : int, optional
        The numbers of on-demand and spot nodes for which to choose the fastest splits. By default
        they are the plan's, or else 1 and 0.
    tile : int, optional
        Forces square tiles with this edge.
    plan : Plan or path, optional
        Shows this plan's tiles, splits and syncs instead of choosing them.

    Returns
    -------
    str

    Examples
    --------
    >>> A = cm.placeholder((4000, 4000), name="A")
    >>> text = cm.explain(cm.Program(Y=A @ A), machine="c1.medium", transient=2)
    >>> text.splitlines()[0]
    '1 job, 128 GFLOP, split for 1 primary + 2 transient nodes of c1.medium with 2 slots each.'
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
