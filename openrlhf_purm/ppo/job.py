"""Calls OpenRLHF's `train`, with our workers, executor, actors and trainer in place."""

from typing import Any
from unittest.mock import patch

import ray
from openrlhf.cli import train_ppo_ray
from ray.util.placement_group import placement_group

from openrlhf_purm.errors import Paused, UserError
from openrlhf_purm.ppo import output, trainers
from openrlhf_purm.ppo.arguments import own_reward_urls
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.ppo.door import Door
from openrlhf_purm.ppo.policy import PolicyActor, ReferenceActor
from openrlhf_purm.ppo.prompts import Prompts
from openrlhf_purm.ppo.workers import start_workers


def train(config: PPOConfig, args: Any, prompts: Prompts, description: dict[str, Any]) -> None:
    args.data.prompts = ray.put(prompts)
    groups: list[Any] = []
    create_vllm_engines = train_ppo_ray.create_vllm_engines
    # Workers with GPUs of their own go first, before OpenRLHF can take those of their nodes.
    parts = (config.reward, config.gold)
    sharing = [part for part in parts if args.train.colocate_all and part.joins_group]
    workers = {part: start_workers(part) for part in parts if part not in sharing}
    ray.get([worker.__ray_ready__.remote() for started in workers.values() for worker in started])
    # OpenRLHF wants the executor in a file, and this package may lie somewhere else on each node.
    executor = config.ckpt.output_dir / ".executor.py"
    executor.write_text("from openrlhf_purm.ppo.executor import AgentExecutor\n")

    def remember_group(*arguments: Any, **keywords: Any) -> Any:
        groups.append(placement_group(*arguments, **keywords))
        return groups[-1]

    def create_engines(*arguments: Any, **keywords: Any) -> Any:
        # By now --train.colocate_all has made its group. Ours load first, so that vLLM measures what memory is left.
        workers.update({part: start_workers(part, groups[0]) for part in sharing})
        _open_door(config, args, workers[config.reward], workers[config.gold])
        # An earlier run is replaced only now that the reward model and gold are known to load.
        output.claim(config, args, description)
        return create_vllm_engines(*arguments, **keywords | {"agent_func_path": str(executor), "remote_rm_url": None})

    replaced = {
        "placement_group": remember_group,
        "create_vllm_engines": create_engines,
        "PolicyModelActor": ray.remote(PolicyActor),
        "ReferenceModelActor": ray.remote(ReferenceActor),
    }
    trainers.install()
    try:
        with patch.multiple(train_ppo_ray, **replaced):
            train_ppo_ray.train(args)
    except ray.exceptions.RayTaskError as error:
        if isinstance(cause := trainers.root_cause(error), UserError | Paused):
            raise cause from None
        raise


def _open_door(config: PPOConfig, args: Any, reward_workers: list[Any], gold_workers: list[Any]) -> None:
    ray.get([worker.score.remote([]) for worker in reward_workers + gold_workers])
    Door(
        config,
        reward_workers,
        gold_workers,
        own_executor=args.train.agent_func_path,
        own_reward_urls=own_reward_urls(args),
    ).publish()
