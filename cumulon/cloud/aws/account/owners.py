"""Who starts a run, so that `cloud down` can tell one's own runs from colleagues'."""

import getpass
import re
import socket

from cumulon.cloud.aws.account.ec2_api import aws_client, translating_errors
from cumulon.cloud.aws.account.tagged import MAX_TAG_LENGTH

_SSO_ROLE = "assumed-role/AWSReservedSSO_"


def caller_arn(region: str) -> str:
    with translating_errors("tell whose credentials these are", "AWS"):
        return str(aws_client("sts", region).get_caller_identity()["Arn"])


def owner_name(arn: str) -> str:
    """A caller's name, which stays the same from one sign-in to the next."""
    principal = arn.split(":", 5)[-1]
    if principal.startswith(_SSO_ROLE):
        # Identity Center names each session after the person, whichever role they take.
        principal = f"sso/{principal.rpartition('/')[2]}"
    elif not principal.startswith("user/"):
        # Many people may share a role, and tools put the time into the names of its sessions.
        principal = f"{re.sub(r'-?[0-9]{10,}$', '', principal)} as {_login()}"
    return principal[:MAX_TAG_LENGTH]


def current_owner(region: str) -> str:
    return owner_name(caller_arn(region))


def _login() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = ""
    return f"{user}@{socket.gethostname()}"
