"""Whether the user may read the inputs and write the outputs, and their buckets are nearby."""

from collections.abc import Sequence
from typing import NamedTuple

from cumulon.cloud.aws.account.ec2_api import Account, Client
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.launch_spec import LaunchSpec
from cumulon.tiles.errors import FileError, MissingFileError
from cumulon.tiles.formats.reading.ranges import read_range
from cumulon.tiles.io.locations import Location
from cumulon.tiles.io.remote_folder import RemoteFolder


class RunFiles(NamedTuple):
    """Those at URLs."""

    inputs: Sequence[Sequence[Location]] = ()
    """The files of each."""
    written: Sequence[Location] = ()
    """The output folder and the work directory."""


NO_FILES = RunFiles()
INPUT_REMEDY = "Check the URL, and allow yourself s3:ListBucket and s3:GetObject there"


def s3_path(place: Location) -> str | None:
    """Its bucket and key. None if it is elsewhere, even in a store that speaks S3's protocol."""
    if "s3" not in place.filesystem.protocol:
        return None
    options = place.filesystem.storage_options
    has_endpoint = "endpoint_url" in {*options, *(options.get("client_kwargs") or ())}
    return None if has_endpoint else place.path.rstrip("/")


def check_buckets(account: Account, spec: LaunchSpec, findings: Findings, files: RunFiles) -> None:
    firsts = [each[0] for each in files.inputs]
    for first in firsts:
        with findings.collecting("buckets", INPUT_REMEDY):
            if first.size_bytes and not first.is_folder:
                read_range(first, 0, 1)
    for place in files.written:
        _check_writable(place, spec.region, findings)
    paths = filter(None, map(s3_path, (*firsts, *files.written)))
    for bucket in sorted({path.partition("/")[0] for path in paths}):
        with findings.reading("bucket-region", f"the region of the bucket {bucket}", "s3"):
            region = _region_of(account.client("s3"), bucket)
            if region not in (None, spec.region):
                findings.problem(
                    "bucket-region",
                    f"the bucket {bucket} is in {region} and the nodes in {spec.region}, so AWS "
                    "would bill every byte between them, which no plan or limit counts",
                    f"Set region to {region}, or use a bucket in {spec.region}",
                )


def _check_writable(place: Location, region: str, findings: Findings) -> None:
    bucket = (s3_path(place) or "").partition("/")[0]
    try:
        RemoteFolder(place).require_writable()
    except FileError as error:
        if bucket and isinstance(error, MissingFileError):
            message, command = "the bucket does not exist", f"aws s3 mb s3://{bucket}"
            findings.problem(
                "buckets",
                f"cannot write in s3://{bucket}: {message}",
                "Correct the name, or create it",
                f"{command} --region {region}",
            )
        else:
            rights = "s3:ListBucket, GetObject, PutObject and DeleteObject" if bucket else "writes"
            findings.problem("buckets", str(error), f"Allow yourself {rights} there")


def _region_of(s3: Client, bucket: str) -> str | None:
    """S3 tells it even to a caller that it refuses. A missing bucket has none."""
    try:
        answer = s3.head_bucket(Bucket=bucket)
    except s3.exceptions.ClientError as error:
        answer = error.response
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region
