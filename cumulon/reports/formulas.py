"""Sizes and flops as formulas, from the same cost rules that give the numbers."""

from collections import Counter
from functools import cache
from typing import Any

import sympy

from cumulon.plans.ir.expression import Sized
from cumulon.plans.lowering.jobs import Job, Size, Work
from cumulon.plans.lowering.template import Template

_Terms = tuple[tuple[Work, float], ...]
_LETTERS = "mnkpqr"


class Formulas:
    """Lengths are m, n, k and so on, from the longest down. Densities are d1, d2 and so on."""

    def __init__(self, template: Template) -> None:
        self._template = template
        lengths = [length for length in reversed(template.lengths) if length > 1]
        self._lengths = {
            length: sympy.Symbol(_LETTERS[at] if at < len(_LETTERS) else f"n{at + 1}")
            for at, length in enumerate(lengths)
        }
        self._densities: dict[float, Any] = {}
        self._used: set[Any] = set()
        self._sum = cache(self._summed)

    def shape(self, job: Job) -> str:
        symbols = [self._lengths.get(length, length) for length in job.shape]
        self._used.update(symbols)
        return " x ".join(map(str, symbols))

    def flops(self, job: Job) -> str:
        return self._sum(_terms(job))[1]

    def total_flops(self) -> str:
        runs: Counter[_Terms] = Counter()
        for job in self._template.jobs:
            runs[_terms(job)] += job.runs
        return str(sympy.Add(*(count * self._sum(terms)[0] for terms, count in runs.items())))

    def values(self) -> dict[str, float]:
        """The value of each symbol in the formulas returned so far."""
        pairs = (*self._lengths.items(), *self._densities.items())
        return {str(symbol): value for value, symbol in pairs if symbol in self._used}

    def _summed(self, terms: _Terms) -> tuple[Any, str]:
        total = sympy.Add(
            *(
                sympy.nsimplify(count, rational=True)
                * op.flops([self._symbolic(size) for size in operands], self._symbolic(result))
                for (op, operands, result), count in terms
            )
        ).expand()
        self._used.update(total.free_symbols)
        return total, str(total)

    def _symbolic(self, sized: Sized) -> Sized:
        rows, columns = (self._lengths.get(n, sympy.Integer(n)) for n in sized.shape)
        if sized.density is None:
            return Size((rows, columns), None)
        name = f"d{len(self._densities) + 1}"
        return Size((rows, columns), self._densities.setdefault(sized.density, sympy.Symbol(name)))


def _terms(job: Job) -> _Terms:
    """SymPy is slow, so equal work is counted together."""
    counts: dict[Work, float] = {}
    for visit in job.visits:
        if work := visit.step.work:
            counts[work] = counts.get(work, 0) + visit.repeats
    return tuple(counts.items())
