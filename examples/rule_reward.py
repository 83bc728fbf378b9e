"""A rule reward from outside the package, in OpenRLHF's own form: 1 for a response that holds its prompt's label.

purm ppo … --reward.remote_url examples/rule_reward.py --data.label_key answer
purm serve … --rule examples/rule_reward.py
"""


def reward_func(queries: list[str], prompts: list[str], labels: list[object]) -> dict[str, object]:
    """It is called for one sample at a time. A query is the prompt and then the response."""
    (query,), (prompt,), (label,) = queries, prompts, labels
    response = query.removeprefix(prompt)
    right = label not in (None, "") and str(label) in response
    return {"rewards": float(right), "extra_logs": {"words": len(response.split())}}
