"""An executor for --train.agent_func_path whose responses never stop early. OpenRLHF has no flag for that."""

from typing import Any

from openrlhf.utils.agent import SingleTurnAgentExecutor


class AgentExecutor(SingleTurnAgentExecutor):
    async def execute(self, sampling_params: Any, **arguments: Any) -> dict[str, Any]:
        sampling_params.min_tokens = sampling_params.max_tokens
        # Reaching the full length is intended here, so do not mark the response as truncated.
        return await super().execute(sampling_params=sampling_params, **arguments) | {"truncated": False}
