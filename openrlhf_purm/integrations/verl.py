"""A reward function for verl, which calls `purm serve`, so that all of verl's workers share one model and one state.

    reward.custom_reward_function.path=path/to/verl.py reward.custom_reward_function.name=compute_score

verl does not give a reward function the prompt, so each row's `extra_info` must hold it. PURM_URL and PURM_TOKEN say
where the server is, as for OpenRLHF.
"""

from typing import Any

from openrlhf_purm.serving.reward_func import RewardServiceError, post


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, prompt_key: str = "prompt", **_: Any
) -> dict[str, float]:
    """Returns one response's reward and metrics. verl trains on `score`, and logs the other values."""
    prompt = (extra_info or {}).get(prompt_key)
    if prompt is None:
        raise KeyError(
            f"the reward model needs the prompt, and this row's extra_info has no `{prompt_key}`. Copy the prompt into "
            "it, or name its key with +reward.custom_reward_function.reward_kwargs.prompt_key=KEY"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    conversation = [*messages, {"role": "assistant", "content": solution_str}]
    try:
        reply = post({"messages": [conversation], "labels": [ground_truth]})
    except RewardServiceError as error:  # Unlike OpenRLHF, verl propagates an ordinary exception.
        raise ConnectionError(str(error)) from None
    return {"score": reply["rewards"][0], **{name: values[0] for name, values in reply["extra_logs"].items()}}
