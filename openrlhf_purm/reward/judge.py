"""The judge, which labels pairs during a run. Unlike gold's scores, its labels change the reward.

Like gold, it can be a reward model, a Python file or an endpoint.
"""

from collections.abc import Callable, Sequence
from functools import partial

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.reward.config import JudgeConfig
from openrlhf_purm.reward.endpoint import COMPARISON, Endpoint
from openrlhf_purm.reward.gold import Gold

Judge = Callable[[Sequence[tuple[Sample, Sample]]], list[float | None]]
"""For each pair: 1 if the first is better, 0 if the second is, ½ for a tie, and None to abstain."""


def load_judge(config: JudgeConfig) -> Judge:
    if config.is_endpoint:
        return partial(Endpoint(config, COMPARISON).compare, both_orders=not config.one_order)
    return partial(_by_scores, Gold.load(config))


def _by_scores(scorer: Gold, pairs: Sequence[tuple[Sample, Sample]]) -> list[float | None]:
    scores = scorer.score([side for pair in pairs for side in pair])
    return [
        None if first is None or second is None else (first > second) + (first == second) / 2
        for first, second in zip(scores[0::2], scores[1::2], strict=True)
    ]
