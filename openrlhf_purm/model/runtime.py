"""Resolves `auto` to a device and a type."""

import os

import torch

from openrlhf_purm.errors import UserError
from openrlhf_purm.model.config import SHARDED, STREAMED, RuntimeConfig


def device_of(runtime: RuntimeConfig) -> torch.device:
    """For a sharded or streamed model, this is the device that holds its head."""
    if runtime.device in ("auto", SHARDED, STREAMED):
        return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=runtime.device).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {runtime.device}: {error}") from None


def dtype_of(runtime: RuntimeConfig) -> torch.dtype:
    auto = torch.float32 if device_of(runtime).type == "cpu" else torch.bfloat16
    return {"auto": auto, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[runtime.dtype]
