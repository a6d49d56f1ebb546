"""The queue's HTTP routes. Every one needs a user's token."""

import asyncio
import base64
import hmac
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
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
_PAGE, _CANCEL_FORM = "/", "/cancel"
MAX_FORM_BYTES = 1000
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
    def refuse(request: Request, error: CumulonError) -> Response:
        return _refusal(request, _STATUSES.get(type(error), 400), str(error))

    @app.exception_handler(HTTPException)
    def refuse_with_status(request: Request, error: HTTPException) -> Response:
        return _refusal(request, error.status_code, error.detail, error.headers)

    @app.post("/jobs", status_code=201)
    async def submit(user: Caller, request: Request) -> dict[str, Any]:
        check_rate(user, limits.submissions_per_user, "submissions")
        body = await _body(request, "submission", MAX_SUBMISSION_BYTES)
        # One user's submissions wait for each other, and hold no thread meanwhile.
        async with submission_locks[user.id]:
            return await run_in_threadpool(accept, user, body)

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

    @app.get(_PAGE)
    def overview(user: Caller, request: Request) -> HTMLResponse:
        with records.sessions() as session:
            html = page.render(session, user, partial(_proof, request), prices, time.time())
        return HTMLResponse(html, headers=page.HEADERS)

    @app.post(_CANCEL_FORM)
    async def cancel_from_page(user: Caller, request: Request) -> RedirectResponse:
        form = dict(parse_qsl((await _body(request, "form", MAX_FORM_BYTES)).decode("latin-1")))
        number, proof = form.get("job", ""), form.get("proof", "")
        is_ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
        if not (is_ours and hmac.compare_digest(proof.encode(), _proof(request, number).encode())):
            raise Forbidden("the request did not come from this page, so nothing was cancelled")
        if not (number.isdecimal() and int(number) < 2**31):
            raise BadValueError("the form names no job")
        await run_in_threadpool(lambda: engine.cancel(user, find_job(int(number))))
        return RedirectResponse(f"./#job-{int(number)}", 303)

    return app


def _token(request: Request) -> str:
    """A browser also sends Basic authentication with another site's forms. So it only reads,
    except with the page's own form, which has a proof."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and (request.method == "GET" or _route(request) == _CANCEL_FORM):
        with suppress(ValueError):
            return base64.b64decode(value).decode().rpartition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else ""


def _proof(request: Request, job: int | str) -> str:
    """Only one who has the token, or has read that user's page, can know it."""
    return hmac.new(_token(request).encode(), f"cancel job {job}".encode(), "sha256").hexdigest()


def _route(request: Request) -> str | None:
    return getattr(request.scope.get("route"), "path", None)


def _refusal(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if _route(request) in (_PAGE, _CANCEL_FORM):
        html = page.render_refusal(status, message)
        return HTMLResponse(html, status, {**page.HEADERS, **(headers or {})})
    return JSONResponse({"detail": message}, status, headers)


async def _body(request: Request, what: str, max_bytes: int) -> bytes:
    def check_size(nbytes: int) -> None:
        if nbytes > max_bytes:
            raise TooLargeError(f"a {what} is at most {format_bytes(max_bytes)}")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_size(len(body))
    return bytes(body)
