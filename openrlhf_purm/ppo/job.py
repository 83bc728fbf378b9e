"""Calls OpenRLHF's `train`, with our workers, executor, actors and trainer in place."""

from typing import Any
from unittest.mock import patch

import ray
from openrlhf.cli import train_ppo_ray
from ray.util.placement_group import placement_group

from openrlhf_purm.errors import Paused, UserError
from openrlhf_purm.ppo import trainers
from openrlhf_purm.ppo.arguments import own_reward_urls
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.ppo.door import Door
from openrlhf_purm.ppo.policy import PolicyActor, ReferenceActor
from openrlhf_purm.ppo.workers import start_workers


def train(config: PPOConfig, args: Any) -> None:
    groups: list[Any] = []
    doors: list[Door] = []  # Ray ends an actor when the driver drops its handle.
    create_vllm_engines = train_ppo_ray.create_vllm_engines
    # OpenRLHF wants the executor in a file, and this package may lie somewhere else on each node.
    executor = config.ckpt.output_dir / ".executor.py"
    executor.write_text("from openrlhf_purm.ppo.executor import AgentExecutor\n")

    def remember_group(*arguments: Any, **keywords: Any) -> Any:
        groups.append(placement_group(*arguments, **keywords))
        return groups[-1]

    def create_engines(*arguments: Any, **keywords: Any) -> Any:
        # By now --train.colocate_all has made its group. Ours load first, so that vLLM measures what memory is left.
        doors.append(_open_door(config, args, groups[0] if args.train.colocate_all else None))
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


def _open_door(config: PPOConfig, args: Any, shared_gpus: Any) -> Door:
    door = Door(
        config,
        reward_workers=start_workers(config.reward, shared_gpus),
        gold_workers=start_workers(config.gold, shared_gpus),
        input_template=None if args.data.apply_chat_template else args.data.input_template,
        own_executor=args.train.agent_func_path,
        own_reward_urls=own_reward_urls(args),
    )
    ray.get([worker.score.remote([]) for worker in door.reward_workers + door.gold_workers])
    door.publish()
    return door
