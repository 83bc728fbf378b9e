"""The gold model: watched, and never trained on."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.reward_model import DEFAULT_RUNTIME, RewardModel
from openrlhf_purm.plugins import load_attribute

log = logging.getLogger(__name__)

MAX_FAILURES = 24
"""Enough to find two bad samples in a thousand."""


class Gold:
    """Scores samples with its own tokenizer. When it fails, the log has a gap and training goes on."""

    def __init__(self, score: RewardModel | Callable[[list[Sample]], Iterable[float]]) -> None:
        self.scorer = score

    @classmethod
    def load(cls, name: str, runtime: RuntimeConfig = DEFAULT_RUNTIME) -> "Gold":
        """From a reward model, or from a Python file that defines `score(samples)`."""
        return cls(
            load_attribute(name, "score")
            if name.endswith(".py")
            else RewardModel.from_pretrained(name, runtime=runtime)
        )

    def __call__(self, samples: Sequence[Sample]) -> list[float | None]:
        """After a failure each half is tried alone, so that one bad sample leaves one gap."""
        values: list[float | None] = [None] * len(samples)
        waiting, errors = [slice(0, len(samples))], list[Exception]()
        while waiting and len(errors) < MAX_FAILURES:
            part = waiting.pop()
            try:
                values[part] = [value if math.isfinite(value) else None for value in self._score(samples[part])]
            except torch.AcceleratorError:  # Only a new process can use that GPU again.
                raise
            except Exception as error:
                errors.append(error)
                middle = (part.start + part.stop) // 2
                waiting += [slice(part.start, middle), slice(middle, part.stop)] if middle > part.start else []
        if gaps := values.count(None):
            log.error(f"gold failed, so {gaps} samples have no gold_reward: {repr(errors[0]) if errors else 'NaN'}")
        return values

    def _score(self, samples: Sequence[Sample]) -> list[float]:
        if isinstance(self.scorer, RewardModel):
            return [score.mean for score in self.scorer.score(samples)]
        values = [float(value) for value in self.scorer(list(samples))]
        if len(values) != len(samples):
            raise ValueError(f"expected {len(samples)} numbers, but got {values!r:.80}")
        return values
