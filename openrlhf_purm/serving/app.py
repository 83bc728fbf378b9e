"""The routes of `purm serve`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from pydantic import BaseModel, ValidationError

from openrlhf_purm.errors import ScoreError, UserError, require

MAX_BODY_BYTES = 64 * 2**20
MAX_SAMPLES = 8192

Service = Callable[[list[str], list[str] | None], Awaitable[dict[str, Any]]]


class RewardRequest(BaseModel):
    query: list[str]
    prompts: list[str] | None = None


def create_app(service: Future[Service]) -> FastAPI:
    """Requests that come while the service is loading wait for it."""
    app = FastAPI(openapi_url=None)
    registry = CollectorRegistry()
    requests = Counter("purm_requests", "Reward requests, by status", ["status"], registry=registry)
    samples = Counter("purm_samples", "Samples scored", registry=registry)
    cut = Counter("purm_samples_cut", "Samples that were over the length limit", registry=registry)
    seconds = Histogram("purm_request_seconds", "Time from a request to its answer", registry=registry)

    async def answer(request: Request) -> dict[str, Any]:
        body = await _read(request)
        reply = await (await asyncio.wrap_future(service))(body.query, body.prompts)
        samples.inc(len(body.query))
        cut.inc(sum(map(any, zip(reply["extra_logs"]["prompt_cut"], reply["extra_logs"]["response_cut"], strict=True))))
        return reply

    @app.post("/get_reward")
    async def get_reward(request: Request) -> Response:
        with seconds.time():
            try:
                status, reply = 200, await answer(request)
            except HTTPException as error:
                status, reply = error.status_code, {"error": error.detail}
            except UserError as error:
                status, reply = 500 if isinstance(error, ScoreError) else 400, {"error": str(error)}
        requests.labels(status).inc()
        return Response(json.dumps(reply), status, media_type="application/json")

    @app.get("/health")
    async def health() -> Response:
        ready = service.done() and not service.exception()
        return JSONResponse({"status": "ready" if ready else "loading"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _read(request: Request) -> RewardRequest:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    try:
        body = RewardRequest.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from None
    if len(body.query) > MAX_SAMPLES:
        raise HTTPException(413, f"a request may hold at most {MAX_SAMPLES:,} samples")
    require(body.prompts is None or len(body.prompts) == len(body.query), "`prompts` and `query` differ in length")
    return body
