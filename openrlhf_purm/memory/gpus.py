"""Finds the GPUs to plan for, and checks whether a run's peak memory fits on them."""

import logging
from collections.abc import Mapping
from math import ceil
from typing import NamedTuple, Self

import torch

from openrlhf_purm.errors import require
from openrlhf_purm.memory.config import PlanConfig

log = logging.getLogger(__name__)

GIB = 2**30
USABLE = 0.9
"""Settings are chosen to leave a tenth free, since the allocator wastes some and the plan is only a calculation."""
PROCESS = 0.75 * GIB
"""What CUDA and NCCL take in each process that uses a GPU."""

Phases = Mapping[str, float]
"""A GPU's peak bytes in each phase."""


class Gpus(NamedTuple):
    nodes: int
    per_node: int
    size: float
    """The memory of one GPU, in bytes."""

    @classmethod
    def find(cls, config: PlanConfig, dry_run: bool, elsewhere: bool = False) -> Self | None:
        """Returns None if there are no GPUs to plan for. `elsewhere` says that other nodes may have some."""
        here = torch.cuda.device_count()
        require(here or dry_run or elsewhere or not config.given, "there is no GPU here, so --plan needs --dry-run")
        if not (here or config.given):
            return None
        count, gib = config.gpus or here or 1, config.gpu_gib or (None if here else 80)
        nodes = ceil(count / 8) if config.gpus else 1
        return cls(nodes, count // nodes, gib * GIB if gib else torch.cuda.get_device_properties(0).total_memory)

    @property
    def total(self) -> int:
        return self.nodes * self.per_node

    def hold(self, phases: Phases, share: float = USABLE) -> bool:
        return max(phases.values()) <= share * self.size

    def too_small(self, phases: Phases) -> str:
        phase = max(phases, key=phases.__getitem__)
        return f"needs about {phases[phase] / GIB:.0f} GiB during {phase}, on a GPU of {self.size / GIB:.0f} GiB"

    def warn_if_tight(self, phases: Phases) -> None:
        if not self.hold(phases):
            log.warning(f"this run {self.too_small(phases)}, so it may run out of memory")


def in_gib(phases: Phases) -> dict[str, float]:
    return {phase: round(size / GIB, 1) for phase, size in phases.items()}


def refusal(problem: str, cure: str | None) -> str:
    advice = f"It would fit with: {cure}" if cure else "No flags would make it fit. Use more GPUs or a smaller model"
    return f"this run {problem}. {advice}\nThis is a calculation. To try anyway, give a larger --plan.gpu_gib"
