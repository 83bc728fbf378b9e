"""Bradley–Terry regression on fixed features."""

import torch
from torch import Tensor

from openrlhf_purm.methods.base import preference_loss


@torch.enable_grad()
def fit_logistic(
    differences: Tensor,
    gaps: Tensor | float = 0.0,
    targets: Tensor | float = 1.0,
    weights: Tensor | float = 1.0,
    start: Tensor | None = None,
) -> Tensor:
    """The θ that minimises Σ weight · cross-entropy(S(gap + dᵀθ), target) + ½‖θ‖², for the rows d of `differences`.

    The problem is convex, and L-BFGS solves it without the [D, D] matrix that Newton's method would factor.
    """
    fit = (torch.zeros(differences.shape[1]) if start is None else start.clone()).requires_grad_()
    optimizer = torch.optim.LBFGS([fit], max_iter=300, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        each = preference_loss((gaps + differences @ fit).double(), torch.as_tensor(targets).double())
        value = (weights * each).sum() + fit.double().square().sum() / 2
        value.backward()
        return value

    optimizer.step(loss)
    return fit.detach()
