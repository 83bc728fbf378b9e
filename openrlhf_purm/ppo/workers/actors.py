"""The Ray actors that hold the reward model and gold."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.ppo.plan.config import GoldWorkers, RewardWorkers
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.in_process import RewardModels
from openrlhf_purm.reward.watchdog import watchdog

log = logging.getLogger(__name__)


class Worker:
    """Scores samples and keeps nothing, so any number of them give the same rewards."""

    def __init__(self, config: RewardWorkers | GoldWorkers) -> None:
        log_to_stderr()
        self.config = config
        if os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES") and ray.get_gpu_ids():
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        self.model: Gold | RewardModels | None = None
        self.batcher = Batcher(self._score)

    async def score(self, samples: Sequence[Sample]) -> list[Any]:
        return await self.batcher(samples)

    def _score(self, samples: list[Sample]) -> Sequence[Any]:
        """The first call loads the model, so that an error in loading reaches a caller with its cause."""
        self.model = self.model or self._load()
        with watchdog(self.config.timeout) as after_each_pass:
            if isinstance(self.model, RewardModels):
                return self.model.score(samples, after_each_pass)
            return self.model(samples, after_each_pass) if samples else []

    def _load(self) -> Gold | RewardModels:
        config = self.config
        names = [str(config.model_name_or_path)] if isinstance(config, GoldWorkers) else list(config.models.values())
        log.info(f"{type(self).__name__} {os.getpid()} on {ray.util.get_node_ip_address()} loads {', '.join(names)}")
        if isinstance(config, GoldWorkers):
            return Gold.load(names[0], config)
        return RewardModels.load(config.models, config)


class RewardWorker(Worker):
    """Ray names a process after its class."""


class GoldWorker(Worker):
    pass


def start_workers(config: RewardWorkers | GoldWorkers, shared_gpus: Any = None) -> list[Any]:
    """Workers on GPUs of their own, or spread over the placement group `shared_gpus`. A dead one restarts."""
    share = config.share(colocated=shared_gpus is not None)
    kind = GoldWorker if isinstance(config, GoldWorkers) else RewardWorker
    actor = ray.remote(num_cpus=0, num_gpus=share, max_restarts=-1)(kind)
    if shared_gpus:
        places = [PlacementGroupSchedulingStrategy(shared_gpus, at) for at in config.bundles(shared_gpus.bundle_count)]
        return [actor.options(scheduling_strategy=place).remote(config) for place in places]
    return [actor.options(label_selector=config.labels).remote(config) for _ in range(config.count)]
