"""Sends a burst through OpenRLHF's own client, which makes a request for each sample, all at once."""

import asyncio
import socket
import time
from dataclasses import replace
from typing import Any

from benchmarks.speed.contest import Round, Worker


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def url_of(worker: Worker) -> str:
    """Waits until the server listens."""
    port = worker.entry.settings["port"]
    while True:
        worker.ask(None)  # It fails if the server has.
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return f"http://127.0.0.1:{port}/get_reward"
        time.sleep(0.5)


def over_http(worker: Worker, message: dict[str, Any]) -> Round:
    from openrlhf.utils.agent import SingleTurnAgentExecutor

    fetch = SingleTurnAgentExecutor([url_of(worker)])._fetch_rewards_via_http

    async def burst() -> list[Any]:
        samples = zip(message["texts"], message["prompts"], strict=True)
        return await asyncio.gather(*(fetch([text], [prompt], [None]) for text, prompt in samples))

    start = time.perf_counter()
    replies = [reply for (reply,) in asyncio.run(burst())]
    seconds = time.perf_counter() - start
    scores = [reply["extra_logs"].get("proxy_reward", [reply["rewards"][0] - worker.offset])[0] for reply in replies]
    return replace(worker.ask(None), seconds=seconds, scores=scores)
