"""Preference As Reward (Fu et al. 2025, arXiv 2502.18770)."""

import torch
from torch import Tensor

from openrlhf_purm.shaping.base import Shaping


class PAR(Shaping):
    """Turns r into S(`scale` · (r − r_ref)), where r_ref is the mean reward of the first responses to its prompt.

    If --penalty.reference is set, those responses come from that file. A prompt that has not been seen yet gets the
    mean r_ref of those that have.
    """

    def __init__(self, centre: float, spread: float, *, scale: float = 1.0) -> None:
        super().__init__(centre, spread)
        if not scale > 0:
            raise ValueError("scale must be positive")
        self.scale = scale
        self.state = {"prompts": torch.empty(0, dtype=torch.int64), "references": torch.empty(0)}

    def __call__(self, rewards: Tensor, prompts: Tensor) -> Tensor:
        known, references = self.state["prompts"], self.state["references"]
        reference = torch.tensor(self.centre)
        if len(known):
            places = torch.searchsorted(known, prompts).clamp(max=len(known) - 1)
            reference = references[places].where(known[places] == prompts, references.mean())
        return rewards - torch.sigmoid(self.scale * (rewards - reference))

    def observe(self, rewards: Tensor, prompts: Tensor) -> None:
        new = ~torch.isin(prompts, self.state["prompts"])
        added, group, counts = prompts[new].unique(return_inverse=True, return_counts=True)
        means = torch.zeros(len(added)).index_add(0, group, rewards[new]) / counts
        known, order = torch.cat([self.state["prompts"], added]).sort()
        self.state = {"prompts": known, "references": torch.cat([self.state["references"], means])[order]}
