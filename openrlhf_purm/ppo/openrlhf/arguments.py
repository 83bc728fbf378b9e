"""OpenRLHF's flags, read by OpenRLHF's own parser."""

import ast
import inspect
import logging
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from openrlhf.cli import train_ppo_ray

from openrlhf_purm.data.files import split_sources
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.memory.gpus import Gpus
from openrlhf_purm.ppo.checkpoints import Checkpoints
from openrlhf_purm.ppo.cluster import absolute
from openrlhf_purm.ppo.openrlhf.sizes import placement_flags, read_sizes
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.plan import Plan, Ranks
from openrlhf_purm.ppo.plan.sizing import with_workers
from openrlhf_purm.reward.run_log import RunLog

log = logging.getLogger(__name__)

POSTERIOR_KL, EXCESS_KL = 0.1, 0.04
"""The KL coefficients that the posterior and excess penalties were tuned with. Neither penalty prevents reward hacking
without a KL term."""

_OURS = "agent"
_WITHOUT_CUDA = (
    "--actor.num_gpus_per_node 1 --critic.num_gpus_per_node 1 --ref.num_gpus_per_node 1 "
    "--ds.param_dtype fp32 --ds.attn_implementation sdpa --ds.zero_stage 0 --vllm.sync_backend gloo"
)


def read_arguments(config: PPOConfig, flags: list[str], cuda: bool, gpus: Gpus | None) -> Any:
    """Returns the arguments for OpenRLHF's `train`. The user's flags come after our defaults, so they override them."""
    output = config.ckpt.output_dir.resolve()
    defaults = {
        "--ckpt.output_dir": output,
        "--ckpt.path": output / "checkpoints",
        "--logger.tensorboard_dir": output / "tensorboard",
        "--vllm.num_engines": 1,
        # Having a remote reward keeps OpenRLHF from starting a reward model of its own.
        "--reward.remote_url": _OURS,
    }
    require(
        not (given("--train.agent_func", flags) and given("--reward.remote_url", flags)),
        "OpenRLHF ignores --reward.remote_url when --train.agent_func_path is set. Return the reward from your "
        "executor instead",
    )
    ours = [str(word) for item in defaults.items() for word in item]
    ours += placement_flags(config, flags, gpus) if gpus else []
    args = run_parser([*ours, *([] if cuda else _WITHOUT_CUDA.split()), *flags])
    require(args.actor.model_name_or_path, "--actor.model_name_or_path is required")
    require(args.data.prompt_dataset, "--data.prompt_dataset is required")
    if not given("--algo.kl.init", flags):
        args.algo.kl.init_coef = _default_kl(config, args)
    elif args.algo.kl.init_coef < (tuned := _tuned_kl(config, args) or 0):
        log.warning(f"this penalty was tuned with --algo.kl.init_coef {tuned}. With less it may not stop hacking")
    if config.gold.count and args.ckpt.save_steps < 0 and args.eval.steps < 0:
        log.warning("the best policy by gold is kept only with --ckpt.save_steps or --eval.steps")
    _choose_settings(args, flags)
    _make_paths_absolute(args)
    if key := args.logger.wandb.key:
        args.logger.wandb.key = Secret(key)
    return args


class Secret(str):
    """A string that is hidden when OpenRLHF prints its arguments."""

    def __repr__(self) -> str:
        return "'(hidden)'"


def _default_kl(config: PPOConfig, args: Any) -> float:
    """Returns the default KL coefficient. A resumed run keeps the one that it started with."""
    earlier = RunLog(config.ckpt.output_dir)
    if earlier.run.exists() and _resumes_from(args):
        return earlier.description()["kl"]
    return _tuned_kl(config, args) or args.algo.kl.init_coef


def _tuned_kl(config: PPOConfig, args: Any) -> float | None:
    """Returns the KL coefficient tuned for this penalty, if any. It assumes standardised rewards and KL in the
    reward."""
    penalty = config.penalty
    if penalty.raw_units or args.algo.kl.use_loss or not any(config.reward.model_weight):
        return None
    if penalty.shaping == "excess" and penalty.shaping_weight:
        return EXCESS_KL
    return POSTERIOR_KL if penalty.uncertainty == "posterior" and penalty.weight else None


def _choose_settings(args: Any, flags: list[str]) -> None:
    if given("--reward.clip", flags):
        log.warning(
            "--reward.clip_range is applied after the penalty, so the penalty has no effect on a reward outside that "
            "range"
        )
    else:
        args.reward.clip_range = (-math.inf, math.inf)
    if args.train.colocate_all and not given("--vllm.gpu_memory", flags):
        # A shared GPU never has vLLM's default of 0.95 free. The memory plan, if there is one, replaces this value.
        args.vllm.gpu_memory_utilization = 0.5
    if args.reward.normalize_enable:
        log.info("--reward.normalize_enable is turned off: it would give the critic uninitialised statistics")
        args.reward.normalize_enable = False
    if args.ckpt.max_num < 2:
        log.info("--ckpt.max_num is raised to 2: OpenRLHF deletes a checkpoint before it saves the next")
        args.ckpt.max_num = 2
    if not args.algo.kl.init_coef:
        log.info(
            "KL is not measured when --algo.kl.init_coef is 0. To measure it, use 1e-8, which loads a reference model"
        )


def _make_paths_absolute(args: Any) -> None:
    for group in (args.actor, args.critic):
        group.model_name_or_path = absolute(group.model_name_or_path)
    args.train.agent_func_path = absolute(args.train.agent_func_path)
    args.reward.remote_url = [absolute(url) if url.endswith(".py") else url for url in args.reward.remote_url]
    args.ckpt.path = str(Path(args.ckpt.path).resolve())
    args.logger.tensorboard_dir = str(Path(args.logger.tensorboard_dir).resolve())


def make_plan(config: PPOConfig, args: Any, flags: list[str], cuda: bool) -> Plan:
    def ranks(group: Any) -> Ranks:
        return Ranks(group.num_nodes, group.num_gpus_per_node)

    # If the flags set the GPUs of OpenRLHF's own reward model, start one reward worker per such GPU, if they fit.
    sized = given("--reward.num_gpus_per_node", flags) or given("--reward.num_nodes", flags)
    stock_workers = ranks(args.reward).total if sized else None
    if cuda and args.train.colocate_all:
        config = with_workers(config, ranks(args.actor).total, stock_workers)
    config = replace(config, reward=replace(config.reward, num_workers=config.reward.num_workers or stock_workers))
    policy = ranks(args.actor)
    reference = ranks(args.ref) if args.algo.kl.init_coef > 0 else None
    critic = ranks(args.critic) if args.critic.model_name_or_path else None
    copies = args.ds.ring_attn_size * args.ds.tensor_parallel_size
    shares = math.lcm(*(max(1, group.total // copies) for group in (policy, reference, critic) if group))
    micro = 1 if args.train.dynamic_batch_enable or shares == 1 else args.rollout.micro_batch_size
    return Plan(
        config=config,
        policy=args.actor.model_name_or_path,
        critic=args.critic.model_name_or_path,
        kl=args.algo.kl.init_coef,
        policy_ranks=policy,
        reference_ranks=reference,
        critic_ranks=critic,
        engine_gpus=args.vllm.num_engines * args.vllm.tensor_parallel_size,
        colocate_all=args.train.colocate_all,
        colocate_reference=args.train.colocate_actor_ref,
        asynchronous=args.train.async_enable,
        sizes=read_sizes(args),
        samples_per_prompt=args.rollout.n_samples_per_prompt,
        batch_unit=math.lcm(shares * micro, args.rollout.n_samples_per_prompt),
        own_executor=args.train.agent_func_path,
        own_reward_urls=tuple(url for url in args.reward.remote_url if url != _OURS),
        data_files=tuple(
            name for text in (args.data.prompt_dataset, args.eval.dataset) if text for name in split_sources(text)
        ),
        checkpoints=_checkpoints(args),
        wants_resume=args.ckpt.load_enable,
        resumes_from=_resumes_from(args),
    )


def _checkpoints(args: Any) -> Checkpoints:
    return Checkpoints(Path(args.ckpt.path), has_critic=bool(args.critic.model_name_or_path))


def _resumes_from(args: Any) -> int | None:
    return _checkpoints(args).latest() if args.ckpt.load_enable else None


def given(flag: str, flags: list[str]) -> bool:
    return any(word.startswith(flag) for word in flags)


def run_parser(flags: list[str]) -> Any:
    """Runs the module's `if __name__ == "__main__"` block, which parses and checks the flags, up to `train`."""
    main_block = ast.parse(inspect.getsource(train_ppo_ray)).body[-1]
    parsed: list[Any] = []
    scope = vars(train_ppo_ray) | {"__name__": "__main__", "train": parsed.append}

    def refuse(_: Any, message: str) -> None:
        raise UserError(message)

    with patch.object(sys, "argv", ["purm ppo", *flags]), patch("argparse.ArgumentParser.error", refuse):
        try:
            exec(compile(ast.Module([main_block], []), train_ppo_ray.__file__, "exec"), scope)
        except AssertionError as error:
            raise UserError(f"OpenRLHF refuses these flags: {error}") from None
    return parsed[0]
