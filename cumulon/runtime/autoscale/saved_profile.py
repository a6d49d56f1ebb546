"""Keeps what a run on rented nodes has measured, for later plans."""

from dataclasses import replace
from datetime import date

from cumulon.optimizer.catalog.aws import aws_types
from cumulon.optimizer.catalog.saved import load_profiles, save_profile
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.input_access import streamable_inputs
from cumulon.plans.resources import Machine
from cumulon.runtime.autoscale.speed_check import KERNELS, MIN_SHARE, Correction, with_ratios
from cumulon.tiles.formats.watched import WatchedSource


def save_measured(machine: Machine, correction: Correction, template: Template) -> None:
    """Rates that this run says nothing about stay as they were last saved."""
    parts = [part for part in correction.ratios if part in KERNELS]
    # Otherwise the waits show only a bound, or the time to decode a file.
    is_bound = correction.waited_share >= MIN_SHARE and _streams_plain_s3_files(template)
    parts += ["bucket"] if "bucket" in correction.ratios and is_bound else []
    if not parts or machine.name not in aws_types():
        return
    saved = load_profiles().get(machine.name, machine).with_slots(machine.slots)
    found, saved = correction.applied_to(machine), with_ratios(saved, {})
    names = [name for part in parts for name in KERNELS.get(part, [part])]
    others = "estimated, or from earlier measurements" if saved.is_measured else "estimated"
    description = (
        f"Measured on {date.today()} from the times of {correction.tasks:,} tasks of a run: the "
        f"speed of {' and '.join(parts)}. The other speeds are {others}."
    )
    profile = replace(saved, **{name: getattr(found, name) for name in names})
    is_measured = saved.is_measured or "products" in parts
    save_profile(replace(profile, is_measured=is_measured, description=description))


def _streams_plain_s3_files(template: Template) -> bool:
    sources = (template.inputs[matrix].source for matrix in streamable_inputs(template))
    files = (source.files[0] for source in sources if isinstance(source, WatchedSource))
    return all("s3" in file.filesystem.protocol and file.name.endswith(".npy") for file in files)
