"""Runs fp32 linear layers through oneDNN on a CPU. torch's default, MKL, is half as fast on AMD's processors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MIN_ROWS = 32
"""Below this, rearranging the weights costs more than it saves."""


def fast_linears(model: Any) -> AbstractContextManager[Any]:
    """For passes that need no gradient."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    return _OneDNN() if usable and model.device.type == "cpu" and model.dtype == torch.float32 else nullcontext()


class _OneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return _linear(*args)
        if func is torch.addmm and not kwargs and args[0].dim() == 1:  # GPT-2's linear layers.
            return _linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if states.numel() < MIN_ROWS * states.shape[-1]:
        return F.linear(states, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
