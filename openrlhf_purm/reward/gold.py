"""The gold model: watched, and never trained on."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from openrlhf_purm.chunks import by_halves
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.reward_model import DEFAULT_RUNTIME, RewardModel
from openrlhf_purm.plugins import load_attribute

log = logging.getLogger(__name__)

MAX_FAILURES = 8
"""After this many samples of one call have failed, gold is taken to be broken, and the rest are not tried."""


class Gold:
    """Scores samples with its own tokenizer. When it fails, the log has a gap and training goes on."""

    def __init__(self, score: RewardModel | Callable[[list[Sample]], Iterable[float | None]]) -> None:
        self.scorer = score

    @classmethod
    def load(cls, name: str, runtime: RuntimeConfig = DEFAULT_RUNTIME) -> "Gold":
        """From a reward model, or from a Python file that defines `score(samples)`."""
        return cls(
            load_attribute(name, "score")
            if name.endswith(".py")
            else RewardModel.from_pretrained(name, runtime=runtime)
        )

    def __call__(self, samples: Sequence[Sample], progress: Callable[[int], object] = int) -> list[float | None]:
        """After a failure each half is tried alone, so that one bad sample leaves one gap."""
        values: list[float | None] = [None] * len(samples)
        errors: list[Exception] = []
        for part, outcome in by_halves(partial(self._score, progress), samples):
            if not isinstance(outcome, Exception):
                values[part] = outcome
                continue
            if isinstance(outcome, torch.AcceleratorError):  # Only a new process can use that GPU again.
                raise outcome
            errors.append(outcome)
            if len(errors) == MAX_FAILURES:
                break
        if gaps := values.count(None):
            log.error(
                f"gold failed, so {gaps} samples have no gold_reward: {repr(errors[0]) if errors else 'no number'}"
            )
        return values

    def _score(self, progress: Callable[[int], object], samples: Sequence[Sample]) -> list[float | None]:
        if isinstance(self.scorer, RewardModel):
            return [score.mean for score in self.scorer.score(samples, progress=progress)]
        values = [math.nan if value is None else float(value) for value in self.scorer(list(samples))]
        if len(values) != len(samples):
            raise ValueError(f"expected {len(samples)} numbers, but got {values!r:.80}")
        return [value if math.isfinite(value) else None for value in values]
