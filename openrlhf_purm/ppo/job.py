"""Calls OpenRLHF's `train`, with our workers, executor and trainer in place."""

from math import ceil
from typing import Any
from unittest.mock import patch

import ray
from openrlhf.cli import train_ppo_ray
from ray.util.placement_group import placement_group

from openrlhf_purm.errors import UserError
from openrlhf_purm.ppo import executor, trainer
from openrlhf_purm.ppo.arguments import own_reward_urls
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.ppo.door import Door
from openrlhf_purm.ppo.workers import start_workers


def gpus_needed(config: PPOConfig, args: Any) -> int:
    def size(group: Any) -> int:
        return group.num_nodes * group.num_gpus_per_node

    engines = args.vllm.num_engines * args.vllm.tensor_parallel_size
    critic = size(args.critic) if args.critic.model_name_or_path else 0
    if args.train.colocate_all:
        return size(args.actor) + engines * args.train.async_enable
    reference = size(args.ref) if args.algo.kl.init_coef > 0 and not args.train.colocate_actor_ref else 0
    ours = [workers for workers in (config.reward, config.gold) if workers.model_name_or_path]
    shares = sum(workers.num_workers * workers.share(colocated=False) for workers in ours)
    return size(args.actor) + engines + critic + reference + ceil(shares)


def train(config: PPOConfig, args: Any) -> None:
    groups: list[Any] = []
    doors: list[Door] = []  # Ray ends an actor when the driver drops its handle.
    create_vllm_engines = train_ppo_ray.create_vllm_engines

    def remember_group(*arguments: Any, **keywords: Any) -> Any:
        groups.append(placement_group(*arguments, **keywords))
        return groups[-1]

    def create_engines(*arguments: Any, **keywords: Any) -> Any:
        # By now --train.colocate_all has made its group. Ours load first, so that vLLM measures what memory is left.
        doors.append(_open_door(config, args, groups[0] if args.train.colocate_all else None))
        return create_vllm_engines(
            *arguments, **keywords | {"agent_func_path": executor.__file__, "remote_rm_url": None}
        )

    trainer.install()
    try:
        with patch.multiple(train_ppo_ray, placement_group=remember_group, create_vllm_engines=create_engines):
            train_ppo_ray.train(args)
    except ray.exceptions.RayTaskError as error:
        cause = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, UserError):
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
