"""Reward models that know what they don't know, and OpenRLHF PPO on r − λ·u."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

__all__ = ["PenalizedReward", "RewardModel", "Sample"]

_HOMES = {"PenalizedReward": "reward.core", "RewardModel": "model.reward_model", "Sample": "data.sample"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


# Loading the model registers it with transformers' Auto classes, and takes seconds. Our commands start without it.
if Path(sys.argv[0]).name != "purm" and not any(word.startswith(f"{__name__}.cli.") for word in sys.orig_argv):
    __getattr__("RewardModel")
