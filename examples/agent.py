"""An agent in OpenRLHF's own form. After its first turn it is told the prompt's label, as a tool's result.

purm ppo … --train.agent_func_path examples/agent.py --data.label_key answer --data.apply_chat_template
"""

from typing import Any

import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor

TOKENS_A_TURN = 8


class Lookup(AgentInstanceBase):
    def __init__(self) -> None:
        self.turns = 0

    async def step(self, state: dict[str, Any], **_: Any) -> dict[str, Any]:
        """The feedback goes on in the policy's chat template, which here is ChatML."""
        self.turns += 1
        done = self.turns == 2
        result = f"<|im_end|>\n<|im_start|>tool\n{state['label']}<|im_end|>\n<|im_start|>assistant\n"
        right = done and str(state["label"]) in state["action_text"]
        return {"rewards": torch.tensor(float(right)), "environment_feedback": "" if done else result, "done": done}


class ShortTurns:
    """OpenRLHF lets one turn use up the whole of --data.max_len. This engine ends each turn sooner."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    async def generate(self, tokens: list[int], settings: Any, **rest: Any) -> Any:
        settings.max_tokens = min(settings.max_tokens, TOKENS_A_TURN)
        return await self.engine.generate(tokens, settings, **rest)


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self) -> None:
        super().__init__(Lookup)

    async def execute(self, llm_engine: Any, **arguments: Any) -> dict[str, Any]:
        return await super().execute(llm_engine=ShortTurns(llm_engine), **arguments)
