"""What a driver asks of a Dask cluster, and what the scheduler tells it of the workers."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from cumulon.plans.resources import Machine, Role
from cumulon.runtime.backends.dask.software import Software
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.protocol import LoadReading, NodeInfo, NodeNoticed

NAME = "cumulon"
PEER_EVENT = "cumulon-peer-news"
TENANT_EVENT = "cumulon-tenant-news"
LOAD_METRIC = "cumulon_load"
DEFAULT_NAMES: Mapping[Role, str] = {"primary": "primary", "transient": "transient"}


@dataclass(frozen=True)
class TenantConfig:
    """The settings of one tenant: a cluster object in some driver. Several may share Dask."""

    software: Software | None = None
    """What workers must have. None if they cannot differ."""
    names: Mapping[Role, str] = field(default_factory=lambda: DEFAULT_NAMES)
    """For each role, the resource or the part of a worker's name that gives it."""
    machine: Machine | None = None
    """Gives a worker's memory. By default that follows from its memory limit."""
    pace: Machine | None = None
    notices: NoticeSource | None = None
    watches_load: bool = False
    owns_cluster: bool = False
    """The scheduler shuts down when the last such tenant leaves."""
    tenant: str = field(default_factory=lambda: uuid.uuid4().hex)

    def role_of(self, name: str, resources: Mapping[str, float]) -> Role | None:
        by_resource = [role for role, word in self.names.items() if resources.get(word)]
        by_name = [role for role, word in self.names.items() if word.lower() in name.lower()]
        roles = by_resource or by_name
        return roles[0] if len(roles) == 1 else None


@dataclass(frozen=True)
class Joined:
    facts: NodeInfo


@dataclass(frozen=True)
class Refused:
    name: str
    fault: str | None = None
    """What is wrong with its software. None if it has no role."""


@dataclass(frozen=True)
class Left:
    node: str


SchedulerEvent = Joined | Refused | Left | NodeNoticed | LoadReading
