"""Trains reward models that report an uncertainty u with each reward r, and runs OpenRLHF's PPO on r − λ·u."""

from importlib import import_module
from typing import Any

from openrlhf_purm.auto_classes import register_with_transformers

__all__ = ["PenalizedReward", "RewardModel", "RewardPipeline", "Sample", "calibrate", "compare", "evaluate", "train"]

_HOMES = {
    "PenalizedReward": "reward.in_process",
    "RewardModel": "model.reward_model",
    "RewardPipeline": "reward.pipeline",
    "Sample": "data.sample",
    **dict.fromkeys(("calibrate", "compare", "evaluate", "train"), "notebook"),
}


def __getattr__(name: str) -> Any:
    """Imports each public name on first use, because importing torch takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


register_with_transformers()
