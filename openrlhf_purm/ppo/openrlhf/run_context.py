"""What the rollout actors and the trainer need to know about a run, and what the first send to the second."""

import time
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
    judge_workers: list[Any]

    def publish(self) -> None:
        """OpenRLHF builds an executor with no arguments, so the context waits in Ray's key-value store."""
        _internal_kv_put(_key("context"), ray.cloudpickle.dumps(self))

    @staticmethod
    def find() -> "RunContext":
        return ray.cloudpickle.loads(_internal_kv_get(_key("context")))


def announce_step(step: int) -> None:
    """Says that the engines now have the weights after this many updates."""
    _internal_kv_put(_key("step"), str(step))


def wait_for_step(step: int) -> None:
    while int(_internal_kv_get(_key("step")) or -1) < step:
        time.sleep(0.05)


def _key(name: str) -> str:
    return f"purm-{name}-{ray.get_runtime_context().get_job_id()}"


@dataclass(frozen=True)
class Rollout:
    """It goes in place of a sample's `label`, the one field that OpenRLHF hands to the trainer untouched."""

    label: Any
    scored: Scored
    extra_logs: dict[str, float]
    """Those of the user's own reward."""
    wait: float
    """Seconds from the end of its prompt's generation to its score."""
