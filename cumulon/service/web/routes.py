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
from limits import RateLimitItem, RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from cumulon.service.client import MAX_SUBMISSION_BYTES
from cumulon.service.execution.budget import OverBudget
from cumulon.service.execution.engine import Busy, Engine
from cumulon.service.execution.intake import Intake, Submission
from cumulon.service.scheduling.scheduler import TooLate
from cumulon.service.storage.output_claims import Taken
from cumulon.service.storage.records import Records
from cumulon.service.storage.tables import Job, User
from cumulon.service.storage.users import user_with
from cumulon.service.web import page, views
from cumulon.tiles.errors import BadValueError, CumulonError, TooLargeError
from cumulon.tiles.io.confinement import Forbidden
from cumulon.tiles.units import format_bytes

REQUESTS, SUBMISSIONS = RateLimitItemPerMinute(6000), RateLimitItemPerMinute(300)
"""Of each user."""
_STATUSES: dict[type[Exception], int] = {
    OverBudget: 402,
    Forbidden: 403,
    Taken: 409,
    TooLate: 409,
    TooLargeError: 413,
    Busy: 429,
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}
_Number = Annotated[int, Path(ge=0, lt=2**31)]


def make_app(records: Records, engine: Engine, intake: Intake, prices: str) -> FastAPI:
    app, limiter = FastAPI(openapi_url=None), FixedWindowRateLimiter(MemoryStorage())

    turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def count(user: User, rate: RateLimitItem, what: str) -> None:
        if not limiter.hit(rate, what, str(user.id)):
            raise Busy(f"the limit is {rate.amount:,} {what} a minute for each user")

    def signed_in(request: Request) -> User:
        if (user := user_with(records.sessions, _token(request))) is None:
            challenge = {"WWW-Authenticate": 'Basic realm="cumulon: your token is the password"'}
            raise HTTPException(401, "this needs a user's token", challenge)
        count(user, REQUESTS, "requests")
        return user

    Caller = Annotated[User, Depends(signed_in)]

    def found(number: int) -> Job:
        if (job := records.job(number)) is None:
            raise HTTPException(404, f"there is no job {number}")
        return job

    def described(job: Job) -> dict[str, Any]:
        with records.sessions() as session:
            return views.described(session, [job], time.time())[0]

    def take(user: User, body: bytes) -> dict[str, Any]:
        try:
            submission = msgspec.json.decode(body, type=Submission)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise BadValueError(f"the submission is malformed: {error}") from None
        known = records.job_by_key(user.id, submission.key)
        return described(known or engine.submit(user, submission, intake.check(submission)))

    @app.exception_handler(CumulonError)
    def refuse(_: Request, error: CumulonError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 400))

    @app.post("/jobs", status_code=201)
    async def submit(user: Caller, request: Request) -> dict[str, Any]:
        count(user, SUBMISSIONS, "submissions")
        body, stated_bytes = bytearray(), int(request.headers.get("content-length", 0))
        _require_small(stated_bytes)
        async for chunk in request.stream():
            body += chunk
            _require_small(len(body))
        # One user's submissions wait for each other, and hold no thread meanwhile.
        async with turns[user.id]:
            return await run_in_threadpool(take, user, bytes(body))

    @app.get("/jobs")
    def list_jobs(_: Caller) -> dict[str, Any]:
        with records.sessions() as session:
            return {"jobs": views.described(session, views.recent_jobs(session), time.time())}

    @app.get("/jobs/{number}")
    def status(_: Caller, number: _Number) -> dict[str, Any]:
        return described(found(number))

    @app.post("/jobs/{number}/cancel")
    def cancel(user: Caller, number: _Number) -> dict[str, Any]:
        engine.cancel(user, found(number))
        return described(found(number))

    @app.get("/")
    def overview(_: Caller) -> HTMLResponse:
        with records.sessions() as session:
            return HTMLResponse(page.render(session, prices, time.time()), headers=_PAGE_HEADERS)

    return app


def _token(request: Request) -> str:
    """A browser sends a password unasked, also for another site's form, so that only reads."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and request.method == "GET":
        with suppress(ValueError):
            return base64.b64decode(value).decode().rpartition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else ""


def _require_small(nbytes: int) -> None:
    if nbytes > MAX_SUBMISSION_BYTES:
        raise TooLargeError(f"a submission is at most {format_bytes(MAX_SUBMISSION_BYTES)}")
