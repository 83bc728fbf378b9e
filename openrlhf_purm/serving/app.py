"""The routes of `purm serve`."""

import asyncio
import json
import logging
import secrets
from concurrent.futures import Future
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from openrlhf_purm.errors import ScoreError, UserError, first_line
from openrlhf_purm.serving.config import Limits
from openrlhf_purm.serving.metrics import Metrics
from openrlhf_purm.serving.protocol import MAX_VALUES, Body, ClassifyRequest, RewardRequest
from openrlhf_purm.serving.queue import MIB, Queue, Ticket

log = logging.getLogger(__name__)


def create_app(service: Future[Any], limits: Limits, token: str | None) -> FastAPI:
    """Creates the app. `service` resolves to the `RewardService`, and requests that arrive earlier wait for it."""
    app = FastAPI(openapi_url=None)
    queue = Queue(limits)

    def ready() -> bool:
        return service.done() and not service.exception()

    metrics = Metrics(ready, queue)

    def check_token(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if token and not secrets.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "send the server's PURM_TOKEN as `Authorization: Bearer …`")

    async def compute(body: Body) -> dict[str, Any]:
        loaded = await asyncio.wrap_future(service)
        reply, rewards = await (loaded.get_reward if isinstance(body, RewardRequest) else loaded.classify)(body)
        metrics.count(rewards, has_gold=bool(loaded.gold))
        return reply

    async def answer(request: Request, kind: type[Body]) -> Response:
        with metrics.seconds.time():
            try:
                check_token(request)
                with queue.ticket() as ticket:
                    body = await _read(request, kind, ticket, limits.upload_seconds)
                    status, reply = 200, await _unless_abandoned(request, compute(body))
            except Exception as error:
                status, message = _refusal(error)
                reply = {"error": message}
        metrics.requests.labels(status).inc()
        headers = {429: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(status)
        return Response(json.dumps(reply), status, headers, media_type="application/json")

    @app.post("/get_reward")
    async def get_reward(request: Request) -> Response:
        return await answer(request, RewardRequest)

    @app.post("/classify")
    async def classify(request: Request) -> Response:
        return await answer(request, ClassifyRequest)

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


async def _read(request: Request, kind: type[Body], ticket: Ticket, seconds: float) -> Body:
    """Reads and parses a request. Each MiB must arrive within `seconds`, so a slow client cannot hold queue space."""
    data, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(seconds) as timer:
            async for chunk in request.stream():
                ticket.add(size=len(chunk))
                if len(data) // MIB < (len(data) + len(chunk)) // MIB:
                    timer.reschedule(loop.time() + seconds)
                data += chunk
    except TimeoutError:
        raise HTTPException(
            408,
            f"the upload was too slow: each MiB of the body must arrive within {seconds:g} s (--limit.upload_seconds)",
        ) from None
    body = await asyncio.to_thread(kind.parse, data) if len(data) > MAX_VALUES else kind.parse(data)
    ticket.add(samples=body.count)
    return body


async def _unless_abandoned(request: Request, work: Any) -> Any:
    """Awaits `work`, but cancels it if the client disconnects. After the body, a disconnect is the only event left."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(request.receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise ClientDisconnect
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
