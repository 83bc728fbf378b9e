"""Parses the output of a user's reward for one sample. OpenRLHF allows a number, a one-item list or a tensor."""

import math
from collections.abc import Mapping
from typing import Any

import torch


def one_number(value: Any) -> float:
    """Converts a value that holds exactly one number to a float. Returns NaN for anything else."""
    try:
        return torch.as_tensor(value, dtype=torch.float64).item()
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def finite_logs(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """Returns the extra logs that are finite numbers, and so can be averaged."""
    return {str(name): number for name, value in (logs or {}).items() if math.isfinite(number := one_number(value))}
