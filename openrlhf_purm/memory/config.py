"""The GPUs to plan for."""

from dataclasses import dataclass

from openrlhf_purm.errors import require


@dataclass(frozen=True)
class PlanConfig:
    gpus: int | None = None
    """The number of GPUs to plan for, with up to eight in a node. The default is the GPUs that are available."""
    gpu_gib: float | None = None
    """The memory of each GPU in GiB. The default is that of this machine's first GPU, or 80 if it has none."""

    def __post_init__(self) -> None:
        require(
            all(value is None or value > 0 for value in vars(self).values()),
            "--plan.gpus and --plan.gpu_gib must be positive",
        )

    @property
    def given(self) -> bool:
        return bool(self.gpus or self.gpu_gib)
