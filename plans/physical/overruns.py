"""What a run expects of its loops, which may go on beyond their `expected_iter`."""

import math
from dataclasses import replace

from cumulon.plans.lowering.template import Instruction, LoopEnd, LoopStart, Template
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.run_history import RunHistory

OVERRUN_RATIO = 1.5
"""Each time that a loop outlasts what was expected, so many times as much is expected."""


def expected_iterations(history: RunHistory) -> list[int]:
    """For each of the template's loops, in view of the iterations that are under way."""
    begun, counts = _open_loops(history), []
    for at, step in enumerate(history.template.script):
        if isinstance(step, LoopStart):
            count = step.loop.expected_iter
            while count < begun.get(at, 0):
                count = min(math.ceil(OVERRUN_RATIO * count), step.loop.max_iter)
            counts.append(count)
    return counts


def runs_to_come(history: RunHistory) -> list[int]:
    """For each job, how many more times it is expected to begin."""
    begun, counts = _open_loops(history), iter(expected_iterations(history))
    # For each loop around a step, its iterations that are still to begin.
    to_begin, runs = [0], []
    is_under_way = [True]
    for at, step in enumerate(history.template.script):
        if isinstance(step, LoopEnd):
            to_begin.pop()
            is_under_way.pop()
            continue
        visits = to_begin[-1] + (is_under_way[-1] and at >= history.position)
        if isinstance(step, LoopStart):
            count = next(counts)
            to_begin.append(visits * step.loop.expected_iter + count - begun.get(at, count))
            is_under_way.append(at in begun)
        else:
            runs.append(visits)
    return runs


def with_iterations(layout: Layout, counts: list[int]) -> Layout:
    """The same jobs and tiles, to be priced as if the loops had these `expected_iter`."""
    template = layout.template
    if counts == [loop.expected_iter for loop in template.loops]:
        return layout
    return Layout(_with_iterations(template, counts), layout.tiling, layout.splits)


def _with_iterations(template: Template, counts: list[int]) -> Template:
    script, matrices, left = list[Instruction](), list(template.matrices), iter(counts)
    loops = []
    for step in template.script:
        if isinstance(step, LoopStart):
            count = next(left)
            allowed = max(step.loop.deadline_iter, count)
            loops.append(replace(step.loop, expected_iter=count, deadline_iter=allowed))
            script.append(LoopStart(loops[-1]))
            made = step.loop.variables
        elif isinstance(step, LoopEnd):
            script.append(LoopEnd(loops.pop(), step.start))
            made = tuple(step.loop.results.values())
        else:
            script.append(replace(step, runs=math.prod(loop.expected_iter for loop in loops)))
            made = (step.output,)
        runs = math.prod(loop.expected_iter for loop in loops)
        for matrix in made:
            matrices[matrix] = replace(matrices[matrix], runs=runs)
    return replace(template, matrices=tuple(matrices), script=tuple(script), cache_key=None)


def _open_loops(history: RunHistory) -> dict[int, int]:
    """By where each starts in the script: its iterations, counting the one under way."""
    starts = []
    for at, step in enumerate(history.template.script[: history.position]):
        if isinstance(step, LoopStart):
            starts.append(at)
        elif isinstance(step, LoopEnd):
            starts.pop()
    return dict(zip(starts, history.iterations, strict=True))
