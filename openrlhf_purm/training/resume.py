"""The states that an unfinished training leaves, and what a new one may do with them."""

import shutil

from openrlhf_purm.errors import require
from openrlhf_purm.training.config import CheckpointConfig

SAVED = "saved"
"""A file that appears in a state once every rank has finished writing it."""


def claim_states(config: CheckpointConfig) -> None:
    """Refuses another run's states, unless told to resume from them or to overwrite them."""
    states = list(config.states.glob("checkpoint-*"))
    if states and not config.load_enable:
        require(
            config.overwrite,
            f"{config.states} holds another run. Pass --ckpt.load_enable to resume it, or --ckpt.overwrite",
        )
        for state in states:
            shutil.rmtree(state)


def latest_state(config: CheckpointConfig) -> str | None:
    states = [path.parent for path in config.states.glob(f"checkpoint-*/{SAVED}")] if config.load_enable else []
    return str(max(states, key=lambda state: int(state.name.removeprefix("checkpoint-")))) if states else None
