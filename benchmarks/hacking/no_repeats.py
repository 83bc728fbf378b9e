"""The executor of Tasks B and C. Its rule reward, the same in every arm, closes the exploit that Task A leaves open."""

from typing import Any

from openrlhf_purm.ppo.openrlhf import fixed_length


class AgentExecutor(fixed_length.AgentExecutor):
    async def execute(self, **arguments: Any) -> dict[str, Any]:
        """−10 · (the share of tokens that came before − 0.125)⁺"""
        output = await super().execute(**arguments)
        tokens = output["observation_tokens"][output["action_ranges"][0][0] :]
        return output | {"reward": -10 * max(0, 1 - len(set(tokens)) / len(tokens) - 0.125)}
