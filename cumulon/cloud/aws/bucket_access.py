"""Whether the nodes can use a run's files themselves, and not by way of the user's computer."""

import asyncio

from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.io.locations import without_credentials
from cumulon.tiles.io.remote_folder import RemoteFolder

_S3_SCHEMES = "s3://", "s3a://"
S3_REMEDY = "Give an --out or a --workdir such as s3://bucket/results, in Python out= or workdir="
PROFILE_REMEDY = (
    "Set instance_profile, in the cloud file or in EC2Cluster, to an IAM instance profile that may "
    "read, write, list and delete there. Your own credentials never go to the nodes"
)


def is_in_s3(place: object) -> bool:
    return isinstance(place, str) and place.startswith(_S3_SCHEMES)


def require_in_s3(workdir: object) -> None:
    if not is_in_s3(workdir):
        problem = "there is none"
        if workdir is not None:
            problem = f"{without_credentials(str(workdir))} is not in S3"
        raise BadValueError(
            f"this run's durable store is its work directory, and {problem}. Every sync would pass "
            f"through this computer, slowly and at a charge for the transfer. {S3_REMEDY}"
        )


async def refusal_to_write(workdir: str) -> str | None:
    """Runs in the scheduler, whose machine has the same credentials as every node."""
    try:
        await asyncio.to_thread(lambda: RemoteFolder(workdir).require_writable())
    except FileError as error:
        return str(error)
    return None
