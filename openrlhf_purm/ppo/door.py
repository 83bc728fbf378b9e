"""What the rollout actors and the trainer need to know about a run's reward."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.score import Score
from openrlhf_purm.ppo.config import PPOConfig


@dataclass(frozen=True)
class Door:
    config: PPOConfig
    reward_workers: list[Any]
    gold_workers: list[Any]
    own_executor: str | None
    own_reward_urls: list[str] | None

    def publish(self) -> None:
        """OpenRLHF builds an executor with no arguments, so the door waits in Ray's key-value store."""
        _internal_kv_put(_key(), ray.cloudpickle.dumps(self))

    @staticmethod
    def find() -> "Door":
        return ray.cloudpickle.loads(_internal_kv_get(_key()))


def _key() -> str:
    return f"purm-door-{ray.get_runtime_context().get_job_id()}"


@dataclass(frozen=True)
class Scored:
    """Rides in a rollout's `label`, the one field that OpenRLHF hands to the trainer untouched."""

    label: Any
    sample: Sample
    score: Score
    rule_reward: float | None
    extra_logs: dict[str, float]
    """Those of the user's own reward."""
    wait: float
    """Seconds from the end of its prompt's generation to its score."""
