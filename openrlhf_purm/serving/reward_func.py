"""Lets stock OpenRLHF call `purm serve` with a token: --reward.remote_url path/to/reward_func.py

It needs only the standard library, so it can be copied anywhere. Each rollout actor reads its environment:

    PURM_URL            The server's /get_reward. By default http://127.0.0.1:5000/get_reward
    PURM_TOKEN          The server's token, if it has one
    PURM_RETRY_SECONDS  How long to wait for a server that has died to come back. By default 40
"""

import json
import os
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

TIMEOUT = 900
_OPENER = build_opener(ProxyHandler({}))  # A web proxy must not see the token.


class RewardServiceError(BaseException):
    """Not an `Exception`, because OpenRLHF swallows those from a reward function and then fails with an unrelated
    error."""


def reward_func(queries: list[str], prompts: list[str], labels: list[Any]) -> dict[str, Any]:
    return post({"query": queries, "prompts": prompts, "labels": labels})


def post(fields: dict[str, Any]) -> dict[str, Any]:
    url = os.environ.get("PURM_URL", "http://127.0.0.1:5000/get_reward")
    body = json.dumps(fields, default=str).encode()
    request = Request(url, body, {"Content-Type": "application/json"})
    if token := os.environ.get("PURM_TOKEN", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    deadline = None
    while True:
        try:
            with _OPENER.open(request, timeout=TIMEOUT) as response:
                return json.load(response)
        except HTTPError as error:
            cause = f"{error.code} {error.read(500).decode(errors='replace')}"
            if error.code == 429:  # The server is busy but alive, so keep retrying.
                deadline = None
            elif error.code not in (502, 503, 504):
                break
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            cause = repr(error)
        deadline = deadline or time.monotonic() + float(os.environ.get("PURM_RETRY_SECONDS", 40))
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    raise RewardServiceError(f"the reward service at {url} failed: {cause}")
