"""A user's own executor. It gives a rule reward, and notes a checksum of the engine's weights for each sample."""

import itertools
import json
import os

from openrlhf.utils.agent import SingleTurnAgentExecutor


class AgentExecutor(SingleTurnAgentExecutor):
    calls = itertools.count()

    async def execute(self, **arguments):
        output = await super().execute(**arguments)
        model = arguments["llm_engine"].llm.sampler.model
        with open(os.environ["SPY_FILE"], "a") as file:  # noqa: PTH123
            file.write(json.dumps(sum(float(p.detach().double().abs().sum()) for p in model.parameters())) + "\n")
        logs = {"own_log": 7.0, "return": [7]} if next(self.calls) % 2 else {"note": "text", "own_log": float("nan")}
        return output | {"reward": float(output["label"]), "extra_logs": logs}
