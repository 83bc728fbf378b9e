"""Refuses, before anything starts, a run that would fail late or train on the wrong thing."""

import socket
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from openrlhf_purm.disk import read_json
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.methods import find_method
from openrlhf_purm.model.checkpoint import find_file, read_config
from openrlhf_purm.model.formats import Format, check_reward_model, identify
from openrlhf_purm.model.tokenizer import load_tokenizer
from openrlhf_purm.ppo.arguments import own_reward_urls
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.ppo.placement import batch_unit, check_sharing


def check(config: PPOConfig, args: Any, cuda: bool) -> None:
    _check_models(config, args)
    _check_critic(config, args)
    _check_urls(args)
    check_sharing(config, args)
    own_reward = args.train.agent_func_path or own_reward_urls(args)
    coefficient = args.reward.stop_properly_penalty_coef
    require(
        coefficient is None or not 0 <= coefficient < 1,
        "--reward.stop_properly_penalty_coef in [0, 1) multiplies the reward, so a cut-off answer with a negative "
        "reward would gain. Give a negative value, which replaces the reward",
    )
    require(
        not args.algo.dynamic_filtering_enable or own_reward or args.algo.dynamic_filtering_range != (0, 1),
        "--algo.dynamic_filtering_enable keeps scores in (0, 1), and ours are centred on 0 and unbounded. "
        "Set --algo.dynamic_filtering_range",
    )
    require(
        not (args.ds.lora.rank and (args.ds.load_in_4bit or args.ds.tensor_parallel_size > 1)),
        "a LoRA policy's weights cannot be merged for the engines under --ds.load_in_4bit or --ds.tensor_parallel_size",
    )
    require(
        not (args.ckpt.load_enable and args.ckpt.disable_ds),
        "--ckpt.load_enable resumes from DeepSpeed's checkpoints, so leave out --ckpt.disable_ds",
    )
    require(not args.data.max_images_per_prompt, "--data.max_images_per_prompt: our reward models read text only")
    require(args.vllm.num_engines > 0, "--vllm.num_engines must be positive")
    samples = args.rollout.batch_size * args.rollout.n_samples_per_prompt
    require(
        args.train.batch_size <= samples,
        f"--train.batch_size {args.train.batch_size} is more than the {samples} samples of a step "
        "(--rollout.batch_size × --rollout.n_samples_per_prompt)",
    )
    require(
        samples % batch_unit(args) == 0,
        f"a step's {samples} samples must be a multiple of {batch_unit(args)}, for each rank to get as many "
        "micro-batches. Change --rollout.batch_size or --rollout.micro_batch_size",
    )
    require(
        (args.rollout.max_new_tokens or 0) < args.data.max_len,
        "--rollout.max_new_tokens must be less than --data.max_len, which also holds the prompt",
    )
    if not cuda:
        needs_cuda = {
            "--ds.packing_samples": args.ds.packing_samples,
            "--ds.enable_sleep": args.ds.enable_sleep,
            "--ds.adam_offload": args.ds.adam_offload,
            "--vllm.sync_with_ray": args.vllm.sync_with_ray,
            "--vllm.sync_backend nccl": args.vllm.sync_backend == "nccl",
            "--vllm.tensor_parallel_size": args.vllm.tensor_parallel_size > 1,
            "--ds.attn_implementation flash_attention": "flash" in args.ds.attn_implementation,
        }
        flags = ", ".join(flag for flag, given in needs_cuda.items() if given)
        require(not flags, f"there is no GPU here, so leave out: {flags}")


def _check_models(config: PPOConfig, args: Any) -> None:
    require(args.actor.model_name_or_path, "--actor.model_name_or_path is required")
    for name in {args.actor.model_name_or_path, args.critic.model_name_or_path} - {None}:
        settings = read_config(name)
        tokenizer = find_file(name, "tokenizer_config.json")
        has_code = "auto_map" in settings or (tokenizer and "auto_map" in read_json(Path(tokenizer)))
        require(
            config.actor.trust_remote_code or not has_code,
            f"{name} ships Python code, which OpenRLHF would run. Pass --actor.trust_remote_code to allow that",
        )
    if (
        (gold := config.gold.model_name_or_path)
        and not gold.endswith(".py")
        and check_reward_model(gold) == Format.OURS
    ):
        find_method(read_config(gold)["method"])
    for file in (gold, args.train.agent_func_path, *args.reward.remote_url):
        require(not str(file).endswith(".py") or Path(str(file)).is_file(), f"{file} does not exist")


def _check_critic(config: PPOConfig, args: Any) -> None:
    policy, critic = args.actor.model_name_or_path, args.critic.model_name_or_path
    if critic in (None, policy):
        return
    cure = "Leave out --critic.model_name_or_path, and the critic starts from the policy"
    require(identify(critic) != Format.OURS, f"OpenRLHF cannot load {critic} as a critic. {cure}")
    ours, theirs = (load_tokenizer(name, config.actor.trust_remote_code).get_vocab() for name in (policy, critic))
    require(ours.items() <= theirs.items(), f"the critic reads the policy's token ids, and {critic} has others. {cure}")


def _check_urls(args: Any) -> None:
    for url in own_reward_urls(args) or ():
        if url.endswith(".py"):
            continue
        address = urlsplit(url)
        require(
            not (address.username or address.password),
            "--reward.remote_url holds a secret, which OpenRLHF would print and send to W&B. "
            "Name a reward_func file that reads it from the environment",
        )
        require(address.scheme in ("http", "https"), f"--reward.remote_url {url} is neither a URL nor a .py file")
        try:
            port = address.port or socket.getservbyname(address.scheme)
            socket.create_connection((address.hostname, port), timeout=10).close()
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach --reward.remote_url {url}: {error}. Start that server first") from None
