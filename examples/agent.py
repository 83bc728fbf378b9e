"""An agent that uses OpenRLHF's interface. After its first turn, it gets the prompt's label as a tool result.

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
        """Returns the reward and the feedback. The feedback must be in the policy's chat format, which here is
        ChatML."""
        self.turns += 1
        done = self.turns == 2
        result = f"<|im_end|>\n<|im_start|>tool\n{state['label']}<|im_end|>\n<|im_start|>assistant\n"
        right = done and str(state["label"]) in state["action_text"]
        return {"rewards": torch.tensor(float(right)), "environment_feedback": "" if done else result, "done": done}


class ShortTurns:
    """Wraps the engine to limit each turn's length. OpenRLHF lets one turn use all of --data.max_len."""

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
