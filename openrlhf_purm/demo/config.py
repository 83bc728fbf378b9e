"""The settings of the demo."""

from dataclasses import dataclass
from pathlib import Path

from openrlhf_purm.errors import require


@dataclass(frozen=True)
class DemoConfig:
    """Trains a reward model, runs PPO against it with and without the penalty, and plots both runs' gold scores."""

    out: Path = Path("runs/demo")
    """The output folder. An earlier demo in it is replaced."""
    steps: int = 80
    """The number of PPO steps in each run."""
    pairs: int = 1024
    """The number of preference pairs to train the reward model on."""
    seed: int = 0
    """Seeds the pairs, the reward model and both runs."""
    data_only: bool = False
    """Only write the task's files, which the tutorial uses: the pairs, the prompts, gold and the PPO settings."""

    def __post_init__(self) -> None:
        require(self.steps > 0 and self.pairs >= 16, "the demo needs at least 1 step and 16 pairs")
