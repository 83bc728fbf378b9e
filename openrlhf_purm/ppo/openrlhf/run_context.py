"""What the rollout actors and the trainer need to know about a run, and what the first send to the second."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from openrlhf_purm.ppo.plan.plan import Plan
from openrlhf_purm.reward.pipeline import Scored


@dataclass(frozen=True)
class RunContext:
    plan: Plan
    reward_workers: list[Any]
    gold_workers: list[Any]

    def publish(self) -> None:
        """OpenRLHF builds an executor with no arguments, so the context waits in Ray's key-value store."""
        _internal_kv_put(_key(), ray.cloudpickle.dumps(self))

    @staticmethod
    def find() -> "RunContext":
        return ray.cloudpickle.loads(_internal_kv_get(_key()))


def _key() -> str:
    return f"purm-context-{ray.get_runtime_context().get_job_id()}"


@dataclass(frozen=True)
class Rollout:
    """It goes in place of a sample's `label`, the one field that OpenRLHF hands to the trainer untouched."""

    label: Any
    scored: Scored
    extra_logs: dict[str, float]
    """Those of the user's own reward."""
    wait: float
    """Seconds from the end of its prompt's generation to its score."""
