"""The queue's HTTP routes. Every one needs a user's token."""

import asyncio
import base64
import time
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse
from limits import RateLimitItem
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from cumulon.service.client import MAX_SUBMISSION_BYTES
from cumulon.service.execution.admission import Admission, Submission
from cumulon.service.execution.budget import OverBudgetError
from cumulon.service.execution.engine import Engine, RateLimitError
from cumulon.service.execution.limits import DEFAULT_LIMITS, ServerLimits
from cumulon.service.scheduling.scheduler import DeadlineError
from cumulon.service.storage.output_claims import OutputTakenError
from cumulon.service.storage.records import Records
from cumulon.service.storage.tables import Job, User
from cumulon.service.storage.users import user_with
from cumulon.service.web import page, views
from cumulon.tiles.errors import BadValueError, CumulonError, TooLargeError
from cumulon.tiles.io.confinement import Forbidden
from cumulon.tiles.units import format_bytes

_STATUSES: dict[type[Exception], int] = {
    OverBudgetError: 402,
    Forbidden: 403,
    OutputTakenError: 409,
    DeadlineError: 409,
    TooLargeError: 413,
    RateLimitError: 429,
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}
_JobId = Annotated[int, Path(ge=0, lt=2**31)]


def make_app(
    records: Records,
    engine: Engine,
    admission: Admission,
    prices: str,
    limits: ServerLimits = DEFAULT_LIMITS,
) -> FastAPI:
    app, limiter = FastAPI(openapi_url=None), FixedWindowRateLimiter(MemoryStorage())

    submission_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def check_rate(user: User, rate: RateLimitItem, what: str) -> None:
        if not limiter.hit(rate, what, str(user.id)):
            raise RateLimitError(f"the limit is {rate.amount:,} {what} a minute for each user")

    def signed_in(request: Request) -> User:
        if (user := user_with(records.sessions, _token(request))) is None:
            challenge = {"WWW-Authenticate": 'Basic realm="cumulon: your token is the password"'}
            raise HTTPException(401, "this needs a user's token", challenge)
        check_rate(user, limits.requests_per_user, "requests")
        return user

    Caller = Annotated[User, Depends(signed_in)]

    def find_job(job_id: int) -> Job:
        if (job := records.job(job_id)) is None:
            raise HTTPException(404, f"there is no job {job_id}")
        return job

    def describe(job: Job) -> dict[str, Any]:
        with records.sessions() as session:
            return views.describe_jobs(session, [job], time.time())[0]

    def accept(user: User, body: bytes) -> dict[str, Any]:
        try:
            submission = msgspec.json.decode(body, type=Submission)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise BadValueError(f"the submission is malformed: {error}") from None
        known = records.job_by_key(user.id, submission.key)
        return describe(known or engine.submit(user, submission, admission.check(submission)))

    @app.exception_handler(CumulonError)
    def refuse(_: Request, error: CumulonError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 400))

    @app.post("/jobs", status_code=201)
    async def submit(user: Caller, request: Request) -> dict[str, Any]:
        check_rate(user, limits.submissions_per_user, "submissions")
        body, stated_bytes = bytearray(), int(request.headers.get("content-length", 0))
        _check_size(stated_bytes)
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))
        # One user's submissions wait for each other, and hold no thread meanwhile.
        async with submission_locks[user.id]:
            return await run_in_threadpool(accept, user, bytes(body))

    @app.get("/jobs")
    def list_jobs(_: Caller) -> dict[str, Any]:
        with records.sessions() as session:
            return {"jobs": views.describe_jobs(session, views.recent_jobs(session), time.time())}

    @app.get("/jobs/{number}")
    def status(_: Caller, number: _JobId) -> dict[str, Any]:
        return describe(find_job(number))

    @app.post("/jobs/{number}/cancel")
    def cancel(user: Caller, number: _JobId) -> dict[str, Any]:
        engine.cancel(user, find_job(number))
        return describe(find_job(number))

    @app.get("/")
    def overview(_: Caller) -> HTMLResponse:
        with records.sessions() as session:
            return HTMLResponse(page.render(session, prices, time.time()), headers=_PAGE_HEADERS)

    return app


def _token(request: Request) -> str:
    """Basic authentication only reads: a browser also sends it with another site's forms."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and request.method == "GET":
        with suppress(ValueError):
            return base64.b64decode(value).decode().rpartition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else ""


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_SUBMISSION_BYTES:
        raise TooLargeError(f"a submission is at most {format_bytes(MAX_SUBMISSION_BYTES)}")
