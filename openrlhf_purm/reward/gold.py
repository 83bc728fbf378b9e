"""The gold model, whose scores monitor a run and never enter the training reward."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from openrlhf_purm.chunks import by_halves
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.plugins import load_attribute
from openrlhf_purm.reward.config import GoldConfig
from openrlhf_purm.reward.endpoint import RATING, Endpoint, Unreachable

log = logging.getLogger(__name__)

MAX_FAILURES = 8
"""The most samples that may fail while one batch is bisected. After that, the rest of the batch is not scored."""


class Gold:
    """Scores samples with a reward model, a function or an endpoint. A failed score is None, and training continues."""

    def __init__(self, score: RewardModel | Callable[[list[Sample]], Iterable[float | None]]) -> None:
        self.scorer = score

    @classmethod
    def load(cls, config: GoldConfig) -> "Gold":
        name = str(config.model_name_or_path)
        if config.is_endpoint:
            return cls(Endpoint(config, RATING).rate)
        return cls(
            load_attribute(name, "score") if config.is_file else RewardModel.from_pretrained(name, runtime=config)
        )

    def __call__(self, samples: Sequence[Sample], progress: Callable[[int], object] = int) -> list[float | None]:
        """Scores the samples. A batch that fails is bisected, so that one bad sample loses only its own score."""
        values: list[float | None] = [None] * len(samples)
        errors: list[Exception] = []
        for part, outcome in by_halves(partial(self._unless_unreachable, progress), samples):
            if not isinstance(outcome, Exception):
                values[part] = outcome
                continue
            if isinstance(outcome, torch.AcceleratorError):  # After a GPU error, only a new process can use that GPU.
                raise outcome
            errors.append(outcome)
            if len(errors) == MAX_FAILURES:
                break
        if gaps := values.count(None):
            log.error(
                f"gold failed, so {gaps} samples have no gold_reward: {repr(errors[0]) if errors else 'no number'}"
            )
        return values

    def _unless_unreachable(self, progress: Callable[[int], object], samples: Sequence[Sample]) -> list[float | None]:
        """Returns None for every sample if the endpoint is unreachable, since bisecting would only repeat the
        failure."""
        try:
            return self.score(samples, progress)
        except Unreachable as error:
            log.error(error)
            return [None] * len(samples)

    def score(self, samples: Sequence[Sample], progress: Callable[[int], object] = int) -> list[float | None]:
        """Scores the samples and, unlike `__call__`, lets errors propagate."""
        if isinstance(self.scorer, RewardModel):
            return [score.mean for score in self.scorer.score(samples, progress=progress)]
        values = [math.nan if value is None else float(value) for value in self.scorer(list(samples))]
        if len(values) != len(samples):
            raise ValueError(f"expected {len(samples)} numbers, but got {values!r:.80}")
        return [value if math.isfinite(value) else None for value in values]
