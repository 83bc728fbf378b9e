"""The routes of `purm serve`."""

import asyncio
import json
import logging
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect

from openrlhf_purm.errors import ScoreError, UserError, first_line, require
from openrlhf_purm.serving.config import Limits
from openrlhf_purm.serving.metrics import Metrics
from openrlhf_purm.serving.queue import Queue, Ticket

log = logging.getLogger(__name__)


class RewardRequest(BaseModel):
    # Without fail_fast, a million wrong items would make a million errors.
    query: Annotated[list[str], Field(fail_fast=True)] | None = None
    messages: Annotated[list[Annotated[list[dict[str, Any]], Field(fail_fast=True)]], Field(fail_fast=True)] | None = (
        None
    )
    """Whole conversations, in place of `query` and `prompts`."""
    tools: list[Any] | None = None
    finished: Annotated[list[bool], Field(fail_fast=True)] | None = None
    prompts: Annotated[list[str], Field(fail_fast=True)] | None = None
    labels: list[Any] | None = None

    @property
    def count(self) -> int:
        return len(self.query or self.messages or ())


Service = Callable[[RewardRequest], Awaitable[dict[str, Any]]]


def create_app(service: Future[Service], limits: Limits, token: str | None) -> FastAPI:
    """Requests that come while the service is loading wait for it."""
    app = FastAPI(openapi_url=None)
    queue = Queue(limits)

    def ready() -> bool:
        return service.done() and not service.exception()

    metrics = Metrics(ready, queue)

    def check_token(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if token and not secrets.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "send the server's PURM_TOKEN as `Authorization: Bearer …`")

    async def answer(request: Request) -> dict[str, Any]:
        check_token(request)
        with queue.ticket() as ticket:
            body = await _read(request, ticket)
            reply = await (await asyncio.wrap_future(service))(body)
        metrics.count(reply)
        return reply

    @app.post("/get_reward")
    async def get_reward(request: Request) -> Response:
        with metrics.seconds.time():
            try:
                status, reply = 200, await answer(request)
            except Exception as error:
                status, message = _refusal(error)
                reply = {"error": message}
        metrics.requests.labels(status).inc()
        headers = {"Retry-After": "1"} if status == 429 else None
        return Response(json.dumps(reply), status, headers, media_type="application/json")

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ready" if ready() else "loading"}, 200 if ready() else 503)

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        check_token(request)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _refusal(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, UserError | ClientDisconnect) and not isinstance(error, ScoreError):
        return 400, str(error)
    log.error(f"a request failed: {first_line(error)}", exc_info=None if isinstance(error, UserError) else error)
    return 500, first_line(error)


async def _read(request: Request, ticket: Ticket) -> RewardRequest:
    data = bytearray()
    async for chunk in request.stream():
        ticket.add(size=len(chunk))
        data += chunk
    try:
        body = RewardRequest.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        raise UserError(f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from None
    require((body.query is None) != (body.messages is None), "query: Field required, or else `messages`, but not both")
    ticket.add(samples=body.count)
    for name in ("prompts", "labels", "tools", "finished"):
        column = getattr(body, name)
        require(column is None or len(column) == body.count, f"`{name}` and the samples differ in length")
    return body
