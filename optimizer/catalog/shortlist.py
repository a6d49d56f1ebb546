"""The machine types to choose among, from the user's names, profiles and catalogue."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cumulon.optimizer.catalog import Listing, assumptions, read_catalog
from cumulon.optimizer.catalog.aws import CATALOG_REGION, AwsOffer, aws_offer, aws_types
from cumulon.optimizer.catalog.estimates import estimated_machine
from cumulon.optimizer.catalog.presets import C1_MEDIUM, PRESETS, find_machine
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.units import format_count

Machines = Machine | PathLike | Sequence[Machine | PathLike]


class Shortlist(NamedTuple):
    machines: tuple[Machine, ...]
    known: dict[str, Machine]
    """All that a name could have meant, in lower case."""
    notes: tuple[str, ...]
    catalog: PathLike | None
    listed: frozenset[str]
    offer: AwsOffer | None
    """The built-in catalogue, unless the user gave another."""

    def find(self, machine: Machine | PathLike) -> Machine:
        if known := self.known.get(name := str(machine).lower()):
            return known
        if self.catalog is not None and isinstance(machine, str) and not Path(machine).exists():
            cause = (
                "does not give the vCPUs and memory of"
                if name in self.listed
                else "has no price for"
            )
            raise BadValueError(f"the catalogue {self.catalog} {cause} {machine!r}")
        if self.offer and name in aws_types() and not Path(name).exists():
            raise BadValueError(
                f"{self.offer.region} did not offer {name} on {self.offer.prices_on}"
            )
        return find_machine(machine)


def make_shortlist(
    machines: Machines | None, catalog: PathLike | None, region: str | None
) -> Shortlist:
    """Names may be joined by commas and take wildcards, and none means all."""
    listings, notes = read_catalog(catalog, region) if catalog is not None else ([], [])
    if offer := aws_offer(region) if catalog is None else None:
        offered, source = offer.machines, "built-in catalogue"
        steady = [name for name, each in aws_types().items() if each.is_searched]
        presets = {name: each for name, each in PRESETS.items() if name not in aws_types()}
    else:
        offered = {listing.name.lower(): m for listing in listings if (m := _profile(listing))}
        steady = [n.name.lower() for n in listings if not (n.is_burstable or n.has_accelerator)]
        source, presets = f"catalogue {catalog} of known size", PRESETS
    listed = frozenset(listing.name.lower() for listing in listings)
    shortlist = Shortlist((), presets | offered, (), catalog, listed, offer)
    chosen: list[Machine] = []
    for wanted in _separate("*" if machines is None else machines):
        if isinstance(wanted, str) and set(wanted) & set("*?[") and not Path(wanted).exists():
            # A wildcard passes over types whose cores are shared, or are not what one pays for.
            names = [n for n in steady if n in offered and fnmatchcase(n, wanted.lower())]
            if not names:
                raise BadValueError(f"no type in the {source} matches {wanted!r}")
            chosen += [offered[name] for name in names]
        else:
            chosen.append(shortlist.find(wanted))
    if not chosen:
        raise BadValueError("the list of machines is empty")
    taken = {machine.name.lower() for machine in chosen}
    notes = [
        *notes,
        *assumptions([listing for listing in listings if listing.name.lower() in taken]),
    ]
    if offer and any(each.price_region not in (None, offer.region) for each in chosen):
        notes.append(
            f"There are no prices for {offer.region} yet, so those of {CATALOG_REGION} stand in. "
            f"Get them with: cumulon market fetch --region {offer.region}"
        )
    estimated = {m for m in chosen if listings and not m.is_measured} - {*PRESETS.values()}
    if len(estimated) > 1:
        notes = [
            *notes,
            f"The speeds of {format_count(len(estimated), 'machine type')} are estimated from "
            "their vCPUs, alike for old and new CPUs. Calibrate the one that you choose.",
        ]
    known = shortlist.known | {machine.name.lower(): machine for machine in chosen}
    return shortlist._replace(
        machines=tuple(dict.fromkeys(chosen)), known=known, notes=tuple(notes)
    )


def _separate(machines: Machines) -> Sequence[Machine | PathLike]:
    if isinstance(machines, str) and "," in machines and not Path(machines).exists():
        return [name.strip() for name in machines.split(",") if name.strip()]
    return machines if isinstance(machines, list | tuple) else [machines]  # type: ignore[list-item]


def _profile(listing: Listing) -> Machine | None:
    """The paper's machine keeps its speeds, and takes the catalogue's price."""
    preset = PRESETS.get(listing.name.lower())
    if preset and (preset is C1_MEDIUM or not (listing.vcpus and listing.memory_bytes)):
        return replace(
            preset, on_demand_price=listing.on_demand_price, spot_price=listing.spot_price
        )
    if not (listing.vcpus and listing.memory_bytes):
        return None
    size = "guessed from its name" if listing.size_is_guessed else "a catalogue's"
    return estimated_machine(
        listing.name,
        f"The price is a catalogue's, and the size is {size}.",
        (listing.on_demand_price, listing.spot_price),
        (listing.vcpus, listing.memory_bytes),
        listing.network_bytes_per_second,
    )
