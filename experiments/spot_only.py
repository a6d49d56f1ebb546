"""A run on spot nodes alone, from a bucket to a bucket, through losses of everything."""

from typing import Any

from experiments._support.common import experiment
from tests.support.bucket_run import on_mock_s3


@experiment
def main(quick: bool) -> dict[str, Any]:
    """16 steps over a 128 MiB matrix on two transient nodes. The driver is killed once, and then
    both workers three times. The bucket is moto on loopback."""
    return {"kind": "measured"} | on_mock_s3(2**13 if quick else 2**17)


if __name__ == "__main__":
    main()
