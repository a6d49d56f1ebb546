"""What commands have learnt from the user's AWS account, kept on this computer for later plans.

Planning never touches the network, so these files are all that it knows beyond the catalogue.
"""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import xxhash
from platformdirs import user_data_path

from cumulon.plans.plan import Plan
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError, real_number
from cumulon.tiles.io.files import make_folder, read_document, write_document

PRICES_VERSION = QUOTAS_VERSION = 1
_SAFE_NAME = re.compile(r"[a-z\d][a-z\d.-]{0,63}")


@dataclass(frozen=True)
class RegionPrices:
    """In US dollars an hour, by instance type. A type that is missing is not offered."""

    region: str
    fetched_on: date
    on_demand: dict[str, float]
    spot: dict[str, float]
    """In the cheapest zone, which is the one that a launch takes."""

    def __post_init__(self) -> None:
        for name, price in (*self.on_demand.items(), *self.spot.items()):
            real_number(f"the price of {name}", price, 1e-9)


@dataclass(frozen=True)
class Quotas:
    """The most vCPUs of the standard families that the account may run. None is not known."""

    region: str
    read_on: date
    spot_vcpus: int | None
    on_demand_vcpus: int | None


def data_folder() -> Path:
    return user_data_path("cumulon", appauthor=False)


def save_prices(prices: RegionPrices) -> Path:
    write_document(path := _new("prices", prices.region), "price list", PRICES_VERSION, prices)
    return path


def load_prices(region: str | None) -> RegionPrices | None:
    """Without a region, those that were saved last."""
    paths = [_path("prices", region)] if region else (data_folder() / "prices").glob("[!.]*.json")
    latest = max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime_ns, default=None)
    return read_document(latest, "price list", PRICES_VERSION, RegionPrices) if latest else None


def save_quotas(quotas: Quotas) -> None:
    write_document(_new("quotas", quotas.region), "quota list", QUOTAS_VERSION, quotas)


def load_quotas(region: str) -> Quotas | None:
    path = _path("quotas", region)
    return read_document(path, "quota list", QUOTAS_VERSION, Quotas) if path.exists() else None


def save_profile(machine: Machine) -> Path:
    """Later plans take its speeds for the catalogue's type of that name, which keeps its prices."""
    machine.save(path := _new("profiles", machine.name))
    return path


def load_profiles() -> dict[str, Machine]:
    paths = sorted((data_folder() / "profiles").glob("[!.]*.json"))
    return {path.stem: Machine.load(path) for path in paths}


def keep_plan(plan: Plan) -> Path:
    """For a plan that the user gave no place. Equal plans share a file."""
    plan.save(path := _new("plans", xxhash.xxh32_hexdigest(repr(plan).encode())))
    return path


def _path(kind: str, name: str) -> Path:
    if not _SAFE_NAME.fullmatch(name.lower()):
        raise BadValueError(f"{name!r} is not the name of an AWS region or instance type")
    return data_folder() / kind / f"{name.lower()}.json"


def _new(kind: str, name: str) -> Path:
    make_folder((path := _path(kind, name)).parent)
    return path
