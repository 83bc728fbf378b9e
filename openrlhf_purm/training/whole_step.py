"""Keeps a loss over several pairs, such as a correlation, exact when a step is split into several passes."""

import copy

import torch
from torch import Tensor

from openrlhf_purm.methods import Labels, Method


@torch.no_grad()
def couples_pairs(head: Method, width: int) -> bool:
    """Whether the loss of some random pairs differs from the mean of their two halves' losses."""
    with torch.random.fork_rng(devices=[]):
        head = copy.deepcopy(head).cpu().eval()
        for parameter in head.parameters():
            parameter.normal_(std=width**-0.5)
        hidden, lengths = torch.randn(8, 2, width), torch.randint(1, 100, (8, 2))
        labels = Labels(torch.ones(8), torch.rand(8), lengths, torch.arange(8))
        whole, *halves = (head.objective(hidden[part], labels[part]) for part in (slice(8), slice(4), slice(4, 8)))
    return not torch.isclose(whole, (halves[0] + halves[1]) / 2, rtol=1e-4, atol=1e-6)


def with_the_others(hidden: Tensor, others: Tensor, share: float) -> Tensor:
    """One pass's states, followed by the rest of the step's, which were computed beforehand with no gradient.

    The whole step's loss is then taken in every pass and weighted by the pass's `share` of the step, which is right
    for the head. The backbone gets its gradient for these states only in this pass, so there the weight is undone.
    """
    return torch.cat([hidden.detach() + (hidden - hidden.detach()) / share, others.to(hidden.device)])
