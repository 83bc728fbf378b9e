"""The gold model: watched, and never trained on."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.reward_model import DEFAULT_RUNTIME, RewardModel
from openrlhf_purm.plugins import load_attribute

log = logging.getLogger(__name__)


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
        try:
            if isinstance(self.scorer, RewardModel):
                values = [score.mean for score in self.scorer.score(samples)]
            else:
                values = [float(value) for value in self.scorer(list(samples))]
            if len(values) != len(samples) or not all(map(math.isfinite, values)):
                raise ValueError(f"expected {len(samples)} finite numbers, but got {values!r:.80}")
        except Exception as error:
            log.error(f"gold failed, so {len(samples)} samples have no gold_reward: {error!r}")
            return [None] * len(samples)
        return list(values)
