"""Passes settings that `cm.run` and the command line do not offer to the objects that they make.

A test that makes the object itself passes them as usual.
"""

from functools import partialmethod

from cumulon.runtime.autoscale.timing import AutoscaleTiming
from cumulon.runtime.options import RunOptions
from cumulon.runtime.scheduler.config import Timing


def pass_to_every(monkeypatch, kind, **arguments):
    """A caller's own keywords win, and so do those of a later call of this."""
    monkeypatch.setattr(kind, "__init__", partialmethod(kind.__init__, **arguments))


def check_at_every_event(monkeypatch, **others):
    timing = AutoscaleTiming(check_seconds=0, replay_check_seconds=0, **others)
    pass_to_every(monkeypatch, RunOptions, autoscale_timing=timing)


def job_by_job(monkeypatch):
    """No batches: small jobs stand for long ones, which the driver shares out."""
    pass_to_every(monkeypatch, Timing, batch_seconds=0)
