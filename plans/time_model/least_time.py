"""A quick estimate of a program's time, before any tiles are chosen."""

import numpy as np

from cumulon.plans.lowering.template import Template
from cumulon.plans.resources import KernelCosts, Machine
from cumulon.plans.time_model.job_form import job_forms
from cumulon.plans.time_model.kernel_work import Kind, WorkColumns, unit_seconds


def least_slot_seconds(template: Template, machine: Machine) -> float:
    """The work of all kernels on one slot, if no tiling repeats any and all fits the cache."""
    if not template.jobs:
        return 0
    tables = [form.work_table for form in job_forms(template)]
    work = WorkColumns.of(np.concat(tables, axis=1))
    amounts = work.by_kind(np.ones_like(work.for_each_tile, np.int64), np.ones_like(work.footprint))
    if any(loop.verdict is not None for loop in template.loops):
        # A tiny loop with a condition often has a limit far beyond the iterations that it takes.
        amounts[Kind.CALLS] = 0
    runs = template.job_runs.repeat([table.shape[1] for table in tables])
    return float(unit_seconds(machine, machine.kernel_costs or KernelCosts()) @ amounts @ runs)
