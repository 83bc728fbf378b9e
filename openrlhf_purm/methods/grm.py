"""GRM (Yang et al. 2024): a language modelling loss that regularises the backbone. It works with any head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from openrlhf_purm.onednn import linear

WEIGHT, BETA = 0.01, 0.1


class LanguageLoss(nn.Module):
    """loss = 0.99 · (the head's loss) − 0.01 · log S(0.1 · Σ log π(chosen)), where π uses the frozen output layer."""

    output_layer: Tensor

    def __init__(self, output_layer: Tensor, softcap: float | None = None) -> None:
        super().__init__()
        self.register_buffer("output_layer", output_layer.detach().clone(), persistent=False)
        self.softcap = softcap

    def forward(self, head_loss: Tensor, states: Tensor, tokens: Tensor, lengths: list[int]) -> Tensor:
        """`states` [T, width] predict `tokens` [T], which are the chosen responses concatenated."""
        # The logits would take most of the memory, so they are computed in blocks and recomputed in the backward pass.
        size = 128 if states.is_cpu else 2048
        blocks = zip(states.split(size), tokens.split(size), strict=True)
        log_probs = torch.cat([checkpoint(self._log_probs, *block, use_reentrant=False) for block in blocks])
        totals = torch.stack([part.sum() for part in log_probs.split(lengths)])
        return (1 - WEIGHT) * head_loss - WEIGHT * F.logsigmoid(BETA * totals).mean()

    def _log_probs(self, states: Tensor, tokens: Tensor) -> Tensor:
        logits = linear(states.to(self.output_layer.dtype), self.output_layer).float()
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return -F.cross_entropy(logits, tokens, reduction="none")
