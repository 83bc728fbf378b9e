"""The settings of the demo."""

from dataclasses import dataclass
from pathlib import Path

from openrlhf_purm.errors import require


@dataclass(frozen=True)
class DemoConfig:
    """Trains a reward model, runs PPO against it without and with the penalty, and plots what gold makes of both."""

    out: Path = Path("runs/demo")
    """Where everything goes. An earlier demo there is replaced."""
    steps: int = 120
    """PPO steps in each run."""
    pairs: int = 2048
    """Preference pairs to train the reward model on."""
    seed: int = 0
    """Seeds the pairs, the reward model and both runs."""

    def __post_init__(self) -> None:
        require(self.steps > 0 and self.pairs >= 16, "the demo needs at least 1 step and 16 pairs")
