"""The run's shared context for the rollout actors and the trainer, and the data that rollouts carry to the trainer."""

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
        """Stores the context in Ray's key-value store, because OpenRLHF constructs an executor with no arguments."""
        _internal_kv_put(_key("context"), ray.cloudpickle.dumps(self))

    @staticmethod
    def find() -> "RunContext":
        return ray.cloudpickle.loads(_internal_kv_get(_key("context")))


def announce_step(step: int) -> None:
    """Publishes that the engines now have the weights from after this many steps."""
    _internal_kv_put(_key("step"), str(step))


def wait_for_step(step: int) -> None:
    while int(_internal_kv_get(_key("step")) or -1) < step:
        time.sleep(0.05)


def _key(name: str) -> str:
    return f"purm-{name}-{ray.get_runtime_context().get_job_id()}"


@dataclass(frozen=True)
class Rollout:
    """A scored sample. It is stored in the sample's `label`, the one field that OpenRLHF passes on unchanged."""

    label: Any
    scored: Scored
    extra_logs: dict[str, float]
    """The extra logs of the user's own reward."""
    wait: float
    """Seconds from the end of its prompt's generation to its score."""
