"""The settings of an audit."""

from dataclasses import dataclass
from typing import Literal

from openrlhf_purm.errors import require

Wordings = Literal["all", "fixed", "kept-out"]


@dataclass(frozen=True)
class AuditConfig:
    fix: bool = False
    """Teach the model that the edits lose, and save it in --out. Its backbone stays as it is."""
    samples: int = 200
    """How many responses each probe edits."""
    wordings: Wordings | None = None
    """The wordings that are audited: all, those that a fix trains on, or those kept out of it. By default all, and
    with --fix those kept out."""
    seed: int = 0
    """It chooses the responses and each edit's wording."""

    def __post_init__(self) -> None:
        require(self.samples > 0, "--samples must be positive")
