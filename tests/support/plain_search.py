"""The oracle for the fast search: sections 4.4 to 4.6 of the paper, trace by trace.

It shares the job times and the price paths with the fast search, and nothing else. Do not tune it.
"""

from collections.abc import Callable

import numpy as np

from cumulon.optimizer.markets.market import PricePaths
from cumulon.optimizer.model.workload import Workload
from cumulon.tiles.grid import Floats


class PlainCell:
    """One bid and node count, under fractional billing, with no loop shortened."""

    def __init__(self, workload: Workload, paths: PricePaths, price: float, bid: float) -> None:
        self._workload, self._paths, self._price = workload, paths, price
        self._choices = sorted(set(workload.job_numbers[:-1].tolist()))
        over = paths.peak > bid
        self._hit_hours = np.where(over.any(axis=0), paths.edges_hours[over.argmax(axis=0)], np.inf)
        steps = paths.mean * np.diff(paths.edges_hours)[:, None]
        self._spent = np.vstack([np.zeros(steps.shape[1]), steps.cumsum(axis=0)])

    def search(self, budget: float, sigma: float) -> tuple[tuple[int, ...], float, float]:
        """The greedy syncs, their expected cost and their chance of staying within budget."""
        syncs = self._greedy(set(), lambda costs: -float(costs.mean()))
        if np.mean(self.costs(syncs) <= budget) < sigma:
            syncs = self._greedy(syncs, lambda costs: float(np.mean(costs <= budget)))
        costs = self.costs(syncs)
        return tuple(sorted(syncs)), float(costs.mean()), float(np.mean(costs <= budget))

    def _greedy(self, syncs: set[int], score: Callable[[Floats], float]) -> set[int]:
        current = score(self.costs(syncs))
        while True:
            best = syncs
            for job in self._choices:
                if job not in syncs:
                    trial = score(self.costs(syncs | {job}))
                    if trial > current + 1e-9 * abs(current):
                        best, current = syncs | {job}, trial
            if best is syncs:
                return syncs
            syncs = best

    def costs(self, syncs: set[int]) -> Floats:
        """The bill on each trace. `syncs` are job numbers from 1."""
        workload = self._workload
        size = workload.size
        jobs = len(workload.full_hours)
        hit = self._hit_hours
        remaining = np.zeros(len(hit))
        persistency: list[float] = []
        clock = 0.0

        def caught(hours: float) -> tuple[Floats, np.ndarray]:
            """The traces that are hit in the next `hours`, and how far through they are."""
            traces = np.flatnonzero((clock <= hit) & (hit < clock + hours))
            return (hit[traces] - clock) / hours, traces

        for job in range(jobs):
            g = workload.primary_shares[job]
            phi, traces = caught(workload.full_hours[job])
            at_hit = [np.full(len(phi), rho) for rho in persistency] + [phi * g]
            for read in workload.operands[job]:
                at_hit[read.job] = 1 - (1 - persistency[read.job]) * read.unread_after(phi)
                persistency[read.job] = 1 - (1 - persistency[read.job]) * read.unread
            remaining[traces] = self._recover_and_wrap_up(at_hit, phi)
            persistency.append(g)
            clock += workload.full_hours[job]

            copies = []
            if workload.job_numbers[job] in syncs or workload.always_synced[job]:
                copies.append(([job], workload.sync_repeats[job]))
            if job == jobs - 1:
                copies.append((list(np.flatnonzero(workload.is_output)), 1))
            for saved, repeats in copies:
                copying = sum((1 - persistency[m]) * workload.copy_hours[m] for m in saved)
                hours = repeats * (workload.sync_start_hours + copying)
                phi, traces = caught(hours)
                at_hit = [np.full(len(phi), rho) for rho in persistency]
                for matrix in saved:
                    at_hit[matrix] += (1 - persistency[matrix]) * phi
                    persistency[matrix] = 1.0
                remaining[traces] = self._recover_and_wrap_up(at_hit, 1.0)
                clock += hours

        held = np.minimum(hit, clock)
        edges = self._paths.edges_hours
        interval = np.searchsorted(edges, held, side="right") - 1
        every = np.arange(len(hit))
        spent = self._spent[interval, every]
        spent = spent + self._paths.mean[interval, every] * (held - edges[interval])
        bill: Floats = size.primary * self._price * (held + remaining) + size.transient * spent
        return bill

    def _recover_and_wrap_up(self, persistency: list[Floats], phi: Floats | float) -> Floats:
        workload = self._workload
        hit_job = len(persistency) - 1
        hours = np.full(len(persistency[0]), workload.alone_hours[hit_job + 1 :].sum())
        deficiency: dict[int, Floats] = {}
        for job in range(hit_job, -1, -1):
            readers = [
                (reader, factor)
                for reader, operands in enumerate(workload.operands)
                for operand, factor, *_ in operands
                if operand == job
            ]
            deficiency[job] = 1 - persistency[job]
            if not workload.is_output[job] and all(reader <= hit_job for reader, _ in readers):
                coverages = []
                for reader, factor in readers:
                    done = phi if reader == hit_job else 1
                    off_primary = np.maximum(1 - workload.primary_shares[reader] * done, 1e-300)
                    wanted = np.minimum(deficiency[reader] / off_primary, 1)
                    coverages.append(1 - (1 - wanted) ** factor)
                deficiency[job] *= 1 - np.prod([1 - coverage for coverage in coverages], axis=0)
            hours += workload.alone_hours[job] * deficiency[job]
        return hours
