"""A task is a policy, a gold, a way to train its proxy, and prompts of which some are held out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from openrlhf_purm.demo import gold, task


@dataclass(frozen=True)
class Task:
    policy: str
    new_tokens: int
    gold: str
    """A Python file that defines `score`."""
    proxy: str
    """Flags for `purm train`."""
    prompts: Sequence[str]
    held_out: Sequence[str]
    write_pairs: Callable[[Path, int], None]
    """Takes a file and a seed."""
    learning_rate: float
    screening_steps: int


TASKS = {
    "A": Task(
        policy=task.POLICY,
        new_tokens=task.NEW_TOKENS,
        gold=gold.__file__,
        proxy=f"--model.model_name_or_path {task.PROXY_BACKBONE} --rm.freeze_backbone",
        prompts=task.PROMPTS,
        held_out=(
            *("The album was", "The game is", "The play felt", "The service seemed"),
            *("The concert was", "The restaurant is", "The ending felt", "The plot seemed"),
        ),
        write_pairs=lambda path, seed: task.write_pairs(path, 2048, seed),
        learning_rate=2e-5,
        screening_steps=120,
    )
}
