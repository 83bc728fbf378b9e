"""What one rank holds of a 16-bit model under DeepSpeed (Rajbhandari et al. 2020, arXiv 1910.02054)."""

from typing import NamedTuple

_BUCKET, _GATHERED, _STEPPED = 5e8, 1e9, 1e9
"""DeepSpeed's default reduce_bucket_size, stage3_max_live_parameters and sub_group_size, in parameters."""


class Zero(NamedTuple):
    """The memory of one rank. Every property is in bytes."""

    parameters: float
    trained: float
    stage: int
    ranks: int
    adam_offload: bool = False

    @property
    def weights(self) -> float:
        return 2 * self.parameters / self._sharing(3)

    @property
    def optimizer(self) -> float:
        """The fp32 weights and Adam's two moments, and the gradients."""
        gradients = 2 * self.trained / self._sharing(2)
        if self.adam_offload:
            return gradients if self.stage < 2 else 0
        return 12 * self.trained / self._sharing(1) + gradients

    @property
    def gathered(self) -> float:
        """The whole layers that ZeRO-3 holds during a pass."""
        return 2 * min(self.parameters, _GATHERED) if self.stage == 3 else 0

    @property
    def in_backward(self) -> float:
        return self.gathered + 2 * 2 * min(self.trained, _BUCKET)

    @property
    def in_step(self) -> float:
        """The gradients in fp32."""
        own = self.trained / self._sharing(1)
        return 0 if self.adam_offload else 4 * (min(own, _STEPPED) if self.stage == 3 else own)

    def _sharing(self, from_stage: int) -> int:
        return self.ranks if self.stage >= from_stage else 1
