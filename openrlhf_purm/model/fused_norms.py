"""Scores with torch's fused RMS norm on a GPU. transformers writes a norm as eight kernels, most of them in fp32."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Formula = Callable[[Tensor, Tensor, float], Tensor]


def _times_weight(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(states, weight.shape, weight, eps)


def _times_one_plus_weight(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's form. Adding 1 to a bf16 weight first would round most of the weight away."""
    normed = F.rms_norm(states, weight.shape, None, eps)
    return torch.addcmul(normed, normed, weight)


def fuse_norms(backbone: Any) -> None:
    """Gives each RMS norm the formula that reproduces it on random inputs. Any other norm is left as it is."""
    for norm in backbone.modules():
        eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
        # accelerate wraps `forward` on a sharded model's modules, and that wrapper must stay.
        is_candidate = type(norm).__name__.endswith("RMSNorm") and "forward" not in vars(norm)
        if is_candidate and eps and norm.state_dict().keys() == {"weight"} and (formula := _formula_of(norm, eps)):
            norm.forward = partial(_forward, norm, formula, eps)


@torch.no_grad()
def _formula_of(norm: Any, eps: float) -> Formula | None:
    trial, rng = copy.deepcopy(norm).to("cpu", torch.float32), torch.Generator().manual_seed(0)
    weight = trial.weight.normal_(generator=rng)
    states = torch.randn(1, 2, *weight.shape, generator=rng) * eps**0.5  # So small that a wrong eps would show.
    expected = trial(states)
    formulas = (_times_weight, _times_one_plus_weight)
    return next((one for one in formulas if torch.allclose(one(states, weight, eps), expected, atol=1e-4)), None)


def _forward(norm: Any, formula: Formula, eps: float, states: Tensor, *others: Any, **keywords: Any) -> Tensor:
    """Training keeps transformers' own code, since that is what the memory plan measures."""
    if norm.training or others or keywords or states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, states, *others, **keywords)
    return formula(states, norm.weight, eps)
