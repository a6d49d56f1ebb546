"""The script that turns a new instance into a node. When it ends, the instance terminates.

It starts plain Dask processes, and the driver then sends them its own cumulon.
"""

import shlex
import sys
from importlib import resources
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from cumulon.plans.resources import Machine, Role
from cumulon.runtime.backends.dask.environment import process_environment
from cumulon.runtime.backends.dask.software import pinned_requirements
from cumulon.runtime.backends.dask.transport.tls_keys import TlsKeys

_PACKAGE = "cumulon.cloud.aws.boot"
SCHEDULER_PORT = 8786
END_MARK, FINGERPRINT_MARK = "cumulon-node-ended-at", "cumulon-node-fingerprint"
# Tiles are not Dask's data, so its memory manager could only pause the worker for good.
_UNMANAGED = {
    f"DASK_DISTRIBUTED__WORKER__MEMORY__{n}": "False" for n in ("TARGET", "SPILL", "PAUSE")
}


class StartupScript(NamedTuple):
    keys: TlsKeys
    region: str
    ends_by: float
    """In seconds of the epoch."""
    timeout_seconds: float
    """How long a new node waits for the key or the scheduler, and the scheduler for its driver."""
    requirements: list[str]

    @classmethod
    def of(cls, region: str, ends_by: float, timeout_seconds: float) -> "StartupScript":
        return cls(TlsKeys.make(), region, ends_by, timeout_seconds, pinned_requirements())

    def script(self, role: Role | None, profile: Machine, head_address: str | None) -> str:
        """Without `head_address` it is the script of the head node, and starts the scheduler.
        Without `role` it starts no worker."""
        templates = Environment(
            loader=PackageLoader(_PACKAGE, ""),
            undefined=StrictUndefined,
            trim_blocks=True,
            # Every value stays one word of the shell.
            finalize=lambda value: shlex.quote(str(value)),
        )
        environment = process_environment(profile.memory_bytes) | _UNMANAGED
        return templates.get_template("startup.sh.jinja").render(
            role=role,
            end_mark=END_MARK,
            fingerprint_mark=FINGERPRINT_MARK,
            slots=profile.slots,
            head_address=head_address,
            port=SCHEDULER_PORT,
            ends_by=round(self.ends_by),
            timeout_seconds=round(self.timeout_seconds),
            python="{}.{}".format(*sys.version_info),
            requirements=self.requirements,
            environment=environment | {"AWS_DEFAULT_REGION": self.region},
            certificate=self.keys.certificate,
            key_receiver=(resources.files(_PACKAGE) / "key_receiver.py").read_text(),
        )
