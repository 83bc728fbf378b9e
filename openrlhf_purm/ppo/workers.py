"""The Ray actors that hold the reward model and gold."""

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
    for index in range(config.num_workers if config.model_name_or_path else 0):
        strategy = None
        if shared_gpus:  # The proxy fills the GPUs from the first, and gold from the last.
            bundle = -1 - index if isinstance(config, GoldWorkers) else index
            strategy = PlacementGroupSchedulingStrategy(shared_gpus, bundle % shared_gpus.bundle_count)
        workers.append(actor.options(scheduling_strategy=strategy).remote(config))
    return workers
