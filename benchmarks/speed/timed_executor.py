"""OpenRLHF's own executor, asking the server at REWARD_URL. It logs how long each sample waited for its reward."""

import os
import time
from typing import Any

from openrlhf.utils.agent import SingleTurnAgentExecutor


class AgentExecutor(SingleTurnAgentExecutor):
    def __init__(self) -> None:
        super().__init__([os.environ["REWARD_URL"]])

    async def _fetch_rewards_via_http(self, *arguments: Any) -> Any:
        start = time.perf_counter()
        (reply,) = await super()._fetch_rewards_via_http(*arguments)
        return [reply | {"extra_logs": {"wait": [time.perf_counter() - start]}}]
