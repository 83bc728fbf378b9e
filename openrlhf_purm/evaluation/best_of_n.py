"""Best-of-n: the gold score of the response that r − λ·u ranks first among n. It is a cheap substitute for PPO."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from openrlhf_purm.errors import require
from openrlhf_purm.metrics import interval
from openrlhf_purm.reward.pipeline import Reward


def kl_bound(n: int) -> float:
    """The upper bound on the KL from the best-of-n policy to the original one: ln n − (n − 1)/n."""
    return math.log(n) - (n - 1) / n


def pick_chances(count: int, n: int) -> Tensor:
    """[count] The chance that the i-th lowest is the best of n drawn: C(i − 1, n − 1) / C(count, n)"""
    rank = torch.arange(2, count + 1, dtype=torch.float64)
    ratios = ((rank - n) / (rank - 1)).clamp(min=0)  # The ratio of each rank's probability to the next rank's.
    return n / count * torch.cat([ratios.flip(0).cumprod(0).flip(0), torch.ones(1)])


def expected_gold(rewards: Tensor, gold: Tensor, sizes: Sequence[int]) -> Tensor:
    """Returns an unbiased estimate of one prompt's best-of-n gold score, for each n in `sizes`. Ties break at
    random."""
    _, rank, counts = rewards.unique(return_inverse=True, return_counts=True)
    ordered = (torch.zeros(len(counts), dtype=gold.dtype).index_add(0, rank, gold) / counts).repeat_interleave(counts)
    return torch.stack([pick_chances(len(gold), n) @ ordered for n in sizes])


def sweep(groups: Sequence[Sequence[Reward]], weights: Sequence[float], max_n: int | None = None) -> dict[str, Any]:
    """Returns the best-of-n gold score for each n and λ. The rewards' penalties must have been computed with λ = 1.

    Only prompts with at least `max_n` responses are used. The default is the median number of responses.
    """
    max_n = max_n or median_low(map(len, groups))
    require(max_n > 1, "most prompts have one response. Give several for each, or set --max_n to use those that do")
    groups = [group for group in groups if len(group) >= max_n]
    require(groups, f"no prompt has {max_n} responses. Lower --max_n")
    require(
        all(one.gold_reward is not None for group in groups for one in group),
        "gold failed to score some responses. Its error is logged above",
    )
    sizes = sorted({*(2**power for power in range(max_n.bit_length())), max_n})
    columns = [
        torch.tensor([[one.proxy_reward, one.penalty, one.gold_reward] for one in group], dtype=torch.float64).T
        for group in groups
    ]
    gold = {
        w: torch.stack([expected_gold(r - w * u, g, sizes) for r, u, g in columns]) for w in sorted({0.0, *weights})
    }
    gains = {weight: found[:, -1] - gold[0][:, -1] for weight, found in gold.items()}
    return {
        "prompts": len(groups),
        "n": sizes,
        "kl": list(map(kl_bound, sizes)),
        "weights": [
            {"weight": w, "gold": gold[w].mean(0).tolist(), "gain": interval(gains[w], torch.arange(len(groups)))}
            for w in gold
        ],
        "best_weight": max(gold, key=lambda weight: float(gains[weight].mean())),
    }
