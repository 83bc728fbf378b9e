"""PAR (Fu et al. 2025) as an executor: the mean of S(r − r_ref) over the starting policy's responses to the prompt."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from openrlhf_purm import RewardModel
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.ppo.openrlhf import fixed_length
from openrlhf_purm.reward.batcher import Batcher


class AgentExecutor(fixed_length.AgentExecutor):
    def __init__(self) -> None:
        super().__init__()
        self.settings = json.loads(Path(os.environ["PAR_SETTINGS"]).read_bytes())
        self.score = Batcher(RewardModel.from_pretrained(self.settings["proxy"]).score)

    async def execute(self, **arguments: Any) -> dict[str, Any]:
        output = await super().execute(**arguments)
        tokens = output["observation_tokens"][output["action_ranges"][0][0] :]
        (score,) = await self.score([make_sample(output["prompt"], arguments["hf_tokenizer"].decode(tokens))])
        leads = score.mean - torch.tensor(self.settings["references"][output["prompt"]])
        return output | {"reward": float(torch.sigmoid(self.settings["scale"] * leads).mean())}
