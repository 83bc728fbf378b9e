"""The settings of an audit."""

from dataclasses import dataclass
from typing import Literal

from openrlhf_purm.errors import require

Wordings = Literal["all", "fixed", "kept-out"]


@dataclass(frozen=True)
class AuditConfig:
    fix: bool = False
    """Train the model's last layer to rank the edits below the original responses, and save it in --out. The backbone
    does not change."""
    samples: int = 200
    """How many responses to edit with each probe (each kind of edit)."""
    wordings: Wordings | None = None
    """Which of each probe's wordings to test: all, fixed (those that --fix trains on) or kept-out (every fourth, which
    it does not train on). A probe with fewer than four uses all of them. The default is all, or kept-out with --fix."""
    seed: int = 0
    """The seed for choosing the responses and each edit's wording."""

    def __post_init__(self) -> None:
        require(self.samples > 0, "--samples must be positive")
