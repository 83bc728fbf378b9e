"""The Ray actors that hold the reward model and gold."""

import os
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.ppo.config import GoldWorkers, RewardWorkers
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold


class Worker:
    """Scores samples and keeps nothing, so any number of them give the same rewards."""

    def __init__(self, config: RewardWorkers | GoldWorkers) -> None:
        log_to_stderr()
        self.config = config
        if os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES") and ray.get_gpu_ids():
            os.environ["LOCAL_RANK"] = str(ray.get_gpu_ids()[0])  # Every GPU is visible, so say which is ours.
        self.batcher: Batcher[Sample, Any] | None = None

    async def score(self, samples: Sequence[Sample]) -> list[Any]:
        """The first call loads the model, so that an error in loading reaches a caller with its cause."""
        if self.batcher is None:
            name = self.config.model_name_or_path
            assert name
            if isinstance(self.config, GoldWorkers):
                self.batcher = Batcher(Gold.load(name, self.config))
            else:
                self.batcher = Batcher(RewardModel.from_pretrained(name, runtime=self.config).score)
        return await self.batcher(samples) if samples else []


def start_workers(config: RewardWorkers | GoldWorkers, shared_gpus: Any) -> list[Any]:
    """Workers on GPUs of their own, or spread over the placement group `shared_gpus`. A dead one restarts."""
    share = config.share(colocated=shared_gpus is not None)
    actor = ray.remote(num_cpus=0, num_gpus=share, max_restarts=2, max_task_retries=2)(Worker)
    workers = []
    for bundle in config.bundles(shared_gpus.bundle_count if shared_gpus else 1):
        strategy = PlacementGroupSchedulingStrategy(shared_gpus, bundle) if shared_gpus else None
        workers.append(actor.options(scheduling_strategy=strategy).remote(config))
    return workers
