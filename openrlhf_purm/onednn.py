"""Runs fp32 linear layers through oneDNN on CPUs with AVX-512.

Torch's default library, MKL, does not use AVX-512 on AMD CPUs.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_AVX512 = AVAILABLE and torch.backends.cpu.get_cpu_capability() == "AVX512"
FASTER = _AVX512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
"""Whether to use oneDNN. On Intel's processors, and on any without AVX-512, MKL is about a tenth faster."""

# Each new batch size compiles a kernel of about 1 MiB. By default, torch and oneDNN each cache about 1,000 kernels.
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")

MIN_ROWS = 32
"""With fewer input rows than this, reordering the weights for oneDNN takes more time than it saves."""


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A replacement for `F.linear` that uses oneDNN where that is faster. The gradients are the same."""
    small = states.numel() < MIN_ROWS * states.shape[-1] or min(weight.shape) == 1
    if small or not _serves(states) or torch.is_autocast_enabled("cpu"):
        return F.linear(states, weight, bias)
    if not torch.is_grad_enabled():
        return (_opaque_product if torch.compiler.is_compiling() else _product)(states, weight, bias)
    output = _Product.apply(states, weight)
    return output if bias is None else output + bias


def fast_linears(model: Any) -> AbstractContextManager[Any]:
    """Returns a context in which a transformers model's linear layers run through `linear`."""
    return _Redirect() if _serves(model) else nullcontext()


def _serves(value: Any) -> bool:
    return FASTER and value.device.type == "cpu" and value.dtype == torch.float32


def _product(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


# torch.compile can lower oneDNN's operator only for frozen weights. Wrapping it as a custom operator stops
# torch.compile from tracing into it.
_opaque_product = torch.library.custom_op("purm::linear", _product, mutates_args=())
_opaque_product.register_fake(lambda states, weight, bias=None: F.linear(states, weight, bias))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(states, weight)
        return _product(states, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (states, weight), needed = context.saved_tensors, context.needs_input_grad
        return (
            _product(gradient, weight.T) if needed[0] else None,
            _product(gradient.flatten(0, -2).T, states.flatten(0, -2).contiguous().T) if needed[1] else None,
        )


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].dim() == 1:  # GPT-2's linear layers.
            return linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})
