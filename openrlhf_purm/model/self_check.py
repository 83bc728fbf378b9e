"""The check that every model gets when it is loaded: our forward pass against transformers' own, on two samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError, first_line, require
from openrlhf_purm.model import forward
from openrlhf_purm.model.packable import TOLERANCE
from openrlhf_purm.onednn import fast_linears

if TYPE_CHECKING:
    from openrlhf_purm.model.reward_model import RewardModel

_PROMPT = (Message("user", "Name a fruit."),)
SAMPLES = [Sample(_PROMPT, "A pear."), Sample(_PROMPT, "One that grows here is the plum.")]
"""They share a prompt and differ in length, so that one pass over both has to pack them or to pad one."""


@contextmanager
def checked(
    model: "RewardModel", name: str, stock_reward: Callable[[Sample, Tensor], float] | None = None
) -> Iterator[None]:
    """Runs two samples through the stock model before the block, and through ours after it. They must agree."""
    try:
        sequences = [item.windows[0] for item in model.render(SAMPLES)]
    except UserError as cause:
        raise UserError(f"{name}: {cause}") from None
    backbone, pooling = model.backbone, model.config.pooling
    title = f"{name} ({backbone.config.model_type})"
    with _refusing(title):
        expected = torch.cat([forward.run_padded(backbone, [ids], pooling).pooled for ids in sequences])
        inputs = [torch.tensor([ids], device=backbone.device) for ids in sequences]
        rewards = list(map(stock_reward, SAMPLES, inputs)) if stock_reward else None
    yield
    with _refusing(title), fast_linears(backbone):
        found = model(sequences).pooled
        prediction = model.predict(found)
    require(expected.isfinite().all(), f"{title} gives NaN or infinity for a short sample in {backbone.dtype}")

    tolerance = TOLERANCE[backbone.dtype]
    error = (found[:, : expected.shape[1]].cpu() - expected.cpu()).norm(dim=1) / expected.cpu().norm(dim=1)
    if rewards:  # A reward may be near 0, so its error is also measured against the terms that it is the sum of.
        terms = model.head.get_parameter("score.weight")[0].detach().cpu() * prediction.features
        size = terms.norm(dim=1).maximum(prediction.mean.abs()).clamp(min=1e-12)
        error = error.maximum((prediction.mean - torch.tensor(rewards)).abs() / size)
    require(
        error.max() <= tolerance,
        f"{title} is not supported: on two short samples, openrlhf-purm's forward pass differs from transformers' own "
        f"by {float(error.max()):.1%}, so its scores would be wrong. Use another model, and please report this one",
    )


@contextmanager
def _refusing(title: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (UserError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        raise UserError(f"{title} is not supported: it fails on a short text with `{first_line(error)}`") from error
