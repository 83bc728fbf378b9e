"""The GPUs to plan for."""

from dataclasses import dataclass

from openrlhf_purm.errors import require


@dataclass(frozen=True)
class PlanConfig:
    gpus: int | None = None
    """How many GPUs to plan for, at up to eight a node. By default, those that are there."""
    gpu_gib: float | None = None
    """The memory of each. By default it is that of this machine's first GPU, and in a dry run without one it is 80."""

    def __post_init__(self) -> None:
        require(
            all(value is None or value > 0 for value in vars(self).values()),
            "--plan.gpus and --plan.gpu_gib must be positive",
        )

    @property
    def given(self) -> bool:
        return bool(self.gpus or self.gpu_gib)
