"""A user's own executor. It gives a rule reward, and notes a checksum of the engine's weights for each sample."""

import json
import os

from openrlhf.utils.agent import SingleTurnAgentExecutor


class AgentExecutor(SingleTurnAgentExecutor):
    async def execute(self, **arguments):
        output = await super().execute(**arguments)
        model = arguments["llm_engine"].llm.sampler.model
        with open(os.environ["SPY_FILE"], "a") as file:  # noqa: PTH123
            file.write(json.dumps(sum(float(p.detach().double().abs().sum()) for p in model.parameters())) + "\n")
        return output | {"reward": float(output["label"]), "extra_logs": {"own_log": 7.0}}
