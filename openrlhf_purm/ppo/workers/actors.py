"""The Ray actors that hold the reward models, gold and the judge."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.ppo.plan.config import GoldWorkers, JudgeWorkers, RewardWorkers, Workers
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.in_process import RewardModels
from openrlhf_purm.reward.judge import load_judge
from openrlhf_purm.reward.pipeline import State
from openrlhf_purm.reward.repair import Repair
from openrlhf_purm.reward.watchdog import watchdog

log = logging.getLogger(__name__)


class Worker:
    """A Ray actor that scores samples. It keeps no state between calls, so all copies give the same results."""

    def __init__(self, config: Any) -> None:
        log_to_stderr()
        self.config = config
        if os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES") and ray.get_gpu_ids():
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        self.batcher = Batcher(self._score)

    async def score(self, items: Sequence[Any]) -> list[Any]:
        return await self.batcher(items)

    @cached_property
    def _model(self) -> Any:
        """Loads the model on the first call, so that the caller receives any loading error with its cause."""
        name, address = type(self).__name__, ray.util.get_node_ip_address()
        log.info(f"{name} {os.getpid()} on {address} loads {self.config.model_name_or_path}")
        return self._load()

    def _score(self, items: list[Any]) -> Sequence[Any]:
        model = self._model
        with watchdog(self.config.timeout) as after_each_pass:
            results = self._call(model, items, after_each_pass) if items else []
        torch.cuda.empty_cache()  # Free memory for the engine or the policy that shares this GPU.
        return results

    def _load(self) -> Any:
        raise NotImplementedError

    def _call(self, model: Any, items: list[Any], progress: Callable[[int], object]) -> Sequence[Any]:
        return model(items, progress)


class RewardWorker(Worker):
    def _load(self) -> RewardModels:
        return RewardModels.load(self.config.models, self.config)

    def _call(self, model: RewardModels, items: list[Any], progress: Callable[[int], object]) -> Sequence[Any]:
        return model.score(items, progress)

    async def save_repaired(self, state: State, folder: Path) -> None:
        model, *_ = self._model.values()
        repair = Repair(model.calibration)
        repair.restore(state)
        await asyncio.to_thread(repair.applied_to(model).save_pretrained, folder, overwrite=True)


class GoldWorker(Worker):
    def _load(self) -> Gold:
        return Gold.load(self.config)


class JudgeWorker(Worker):
    def _load(self) -> Any:
        return load_judge(self.config)

    def _call(self, model: Any, items: list[Any], progress: Callable[[int], object]) -> Sequence[Any]:
        return model(items)


_WAITING_CALLS = 1_000_000
"""The actor's concurrency limit. With Ray's default of 1,000, a ping would queue behind a large step's calls, and the
worker would appear dead."""
_KINDS = {RewardWorkers: RewardWorker, GoldWorkers: GoldWorker, JudgeWorkers: JudgeWorker}


def start_workers(config: Workers, shared_gpus: Any = None) -> list[Any]:
    """Starts workers on their own GPUs, or across the placement group `shared_gpus`. Ray restarts any that dies."""
    share = config.share(colocated=shared_gpus is not None)
    actor = ray.remote(num_cpus=0, num_gpus=share, max_restarts=-1, max_concurrency=_WAITING_CALLS)(
        _KINDS[type(config)]
    )
    if shared_gpus:
        places = [PlacementGroupSchedulingStrategy(shared_gpus, at) for at in config.bundles(shared_gpus.bundle_count)]
        return [actor.options(scheduling_strategy=place).remote(config) for place in places]
    return [actor.options(label_selector=config.labels).remote(config) for _ in range(config.count)]
