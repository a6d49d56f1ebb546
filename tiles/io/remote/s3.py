"""S3 with the settings that a long run needs, and with every request counted."""

import asyncio
import io
from itertools import count
from typing import Any
from weakref import WeakSet

import numpy as np
from fsspec.asyn import sync_wrapper
from numpy.typing import NDArray
from s3fs.core import S3FileSystem, version_id_kw  # type: ignore[import-untyped]

from cumulon.tiles.io.remote.retries import ATTEMPTS, pause_seconds
from cumulon.tiles.io.traffic import Traffic, record

MAX_CONNECTIONS = 128
MAX_PUT_BYTES = 5 * 2**30
_PIECE_BYTES = 2**18
_WATCHED_CLIENTS: WeakSet[Any] = WeakSet()


class MeteredS3(S3FileSystem):  # type: ignore[misc]
    """botocore and s3fs repeat a request that is throttled, fails on the server or times out."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        config = {
            "max_pool_connections": MAX_CONNECTIONS,
            "retries": {"mode": "standard", "total_max_attempts": ATTEMPTS},
        }
        options["config_kwargs"] = config | (options.get("config_kwargs") or {})
        # Other machines write to the bucket too, so a remembered listing would soon be wrong.
        super().__init__(*arguments, **{"use_listings_cache": False} | options)

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        if client not in _WATCHED_CLIENTS:
            _WATCHED_CLIENTS.add(client)
            client.meta.events.register("before-send.s3", _count_request)
            client.meta.events.register("after-call.s3.GetObject", _count_answer)
            for operation in ("PutObject", "UploadPart"):
                client.meta.events.register_first(f"before-parameter-build.s3.{operation}", _share)
        return client

    async def _get_with_tag(
        self, path: str, start: int | None, stop: int | None, version_id: str | None = None
    ) -> tuple[NDArray[np.uint8], str | None]:
        """One GET: the bytes, and the ETag of the version that they are from."""
        bucket, key, version_in_path = self.split_path(path)
        request = {"Bucket": bucket, "Key": key, **version_id_kw(version_id or version_in_path)}
        if (start, stop) != (None, None):
            request["Range"] = await self._process_limits(path, start, stop)
        attempts = count(1)
        while True:
            answer = await self._call_s3("get_object", **request)
            try:
                return await _read_body(answer), answer.get("ETag")
            except Exception:
                # The body was cut or went silent. botocore repeats nothing once that has begun.
                if (attempt := next(attempts)) == ATTEMPTS:
                    raise
            await asyncio.sleep(pause_seconds(attempt))

    get_with_tag = sync_wrapper(_get_with_tag)

    async def _cat_file(
        self,
        path: str,
        version_id: str | None = None,
        start: int | None = None,
        end: int | None = None,
        **_: Any,
    ) -> bytes:
        """s3fs would first ask for the size."""
        return (await self._get_with_tag(path, start, end, version_id))[0].tobytes()

    async def _pipe_file(self, path: str, data: bytes, **options: Any) -> Any:
        """One PUT. The parts of a multipart upload would stay, and be billed, if the node died."""
        if len(data) < MAX_PUT_BYTES:
            options["chunksize"] = MAX_PUT_BYTES
        return await super()._pipe_file(path, data, **options)


# `S3FileSystem.clear_instance_cache()` is how a process takes up new credentials.
MeteredS3._cache = S3FileSystem._cache


async def _read_body(answer: dict[str, Any]) -> NDArray[np.uint8]:
    """Piece by piece, since reading it whole would hold it twice."""
    body = answer["Body"]
    try:
        if "ContentLength" not in answer:
            return np.frombuffer(await body.read(), np.uint8)
        content, done = np.empty(answer["ContentLength"], np.uint8), 0
        while piece := await body.read(_PIECE_BYTES):
            content.data[done : done + len(piece)] = piece
            done += len(piece)
        return content
    finally:
        body.close()


class _SharedBytes(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """aiohttp asks for it to learn the size. A writable one would be a copy of the body."""
        return memoryview(self.getvalue())


def _share(params: dict[str, Any], **_: Any) -> None:
    if isinstance(params.get("Body"), bytes):
        params["Body"] = _SharedBytes(params["Body"])


def _count_request(request: Any, event_name: str, **_: Any) -> None:
    """Called for each attempt."""
    written = 0
    if event_name.endswith((".PutObject", ".UploadPart")):
        headers = request.headers
        written = headers.get("X-Amz-Decoded-Content-Length") or headers.get("Content-Length", 0)
    operation = event_name.rpartition(".")[2]
    is_get = operation.startswith(("Get", "Head"))
    is_put = not (is_get or operation.startswith(("Delete", "Abort")))
    record(Traffic(1, bytes_written=int(written), s3_gets=int(is_get), s3_puts=int(is_put)))


def _count_answer(parsed: dict[str, Any], **_: Any) -> None:
    record(Traffic(bytes_read=parsed.get("ContentLength", 0)))
