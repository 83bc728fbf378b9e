"""Reads what a user's own reward says about one sample. OpenRLHF lets it be a number, a list of one, or a tensor."""

import math
from collections.abc import Mapping
from typing import Any

import torch


def one_number(value: Any) -> float:
    """NaN for anything else."""
    try:
        return torch.as_tensor(value, dtype=torch.float64).item()
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def finite_logs(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """The extra logs that can be averaged."""
    return {str(name): number for name, value in (logs or {}).items() if math.isfinite(number := one_number(value))}
