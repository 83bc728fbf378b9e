"""A rule-based reward in OpenRLHF's format: 1 for a response that contains its prompt's label.

purm ppo … --reward.remote_url examples/rule_reward.py --data.label_key answer
purm serve … --rule examples/rule_reward.py
"""


def reward_func(queries: list[str], prompts: list[str], labels: list[object]) -> dict[str, object]:
    """Scores one sample per call. A query is the prompt followed by the response."""
    (query,), (prompt,), (label,) = queries, prompts, labels
    response = query.removeprefix(prompt)
    right = label not in (None, "") and str(label) in response
    return {"rewards": float(right), "extra_logs": {"words": len(response.split())}}
