"""Refuses, before anything starts, a run that would fail late or train on the wrong thing."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from openrlhf_purm.data.files import read_rows
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import CALIBRATION_FILE, read_config
from openrlhf_purm.model.importing import check_reward_model
from openrlhf_purm.ppo.arguments import own_reward_urls
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.reward.sample_log import SampleLog


def check(config: PPOConfig, args: Any, cuda: bool) -> None:
    _check_models(config, args)
    _check_prompts(args)
    _check_placement(config, args)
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
        not args.ds.lora.rank, "--ds.lora.rank: OpenRLHF cannot send a LoRA policy's weights to its rollout engines"
    )
    require(
        not args.reward.normalize_enable,
        "--reward.normalize_enable gives the critic uninitialised statistics. Leave it out: rewards are standardised",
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
        tokenizer = cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False)
        has_code = "auto_map" in settings or (tokenizer and "auto_map" in json.loads(Path(tokenizer).read_bytes()))
        require(
            config.actor.trust_remote_code or not has_code,
            f"{name} ships Python code, which OpenRLHF would run. Pass --actor.trust_remote_code to allow that",
        )
    if (gold := config.gold.model_name_or_path) and not gold.endswith(".py"):
        check_reward_model(gold)
    for file in (gold, args.train.agent_func_path, *args.reward.remote_url):
        require(not str(file).endswith(".py") or Path(str(file)).is_file(), f"{file} does not exist")


def _check_placement(config: PPOConfig, args: Any) -> None:
    require(
        not args.train.colocate_critic_reward,
        "--train.colocate_critic_reward does not place our workers. "
        "Use --train.colocate_all or --reward.gpus_per_worker",
    )
    if args.train.colocate_all:  # Ray would wait for ever for an actor that does not fit.
        roles = 1 + (not args.train.async_enable) + (args.algo.kl.init_coef > 0) + bool(args.critic.model_name_or_path)
        taken = [0.2 * roles] * (args.actor.num_nodes * args.actor.num_gpus_per_node)
        for workers in (config.reward, config.gold):
            for bundle in workers.bundles(len(taken)):
                taken[bundle] += workers.share(colocated=True)
        require(
            round(max(taken), 6) <= 1,
            f"--train.colocate_all leaves {1 - 0.2 * roles:.1f} of each GPU for reward and gold workers. "
            "Lower their num_workers or gpus_per_worker",
        )


def _check_prompts(args: Any) -> None:
    require(args.data.prompt_dataset, "--data.prompt_dataset is required")
    for source in args.data.prompt_dataset.split(","):
        if Path(source).suffix in (".json", ".jsonl", ".parquet"):
            row = next(read_rows(source))
            for flag, key in {"--data.input_key": args.data.input_key, "--data.label_key": args.data.label_key}.items():
                require(
                    not key or row.has(key), f"{source} has no `{key}`. Set {flag} to one of: {', '.join(row.fields)}"
                )


def claim_output(config: PPOConfig, args: Any, description: dict[str, Any]) -> None:
    """Refuses an earlier run's folder, unless told to resume or to overwrite that run."""
    log = SampleLog(config.ckpt.output_dir)
    require(
        not (log.folder / CALIBRATION_FILE).exists(),
        f"{log.folder} holds a reward model. Choose another --ckpt.output_dir",
    )
    states = [Path(args.ckpt.path) / name for name in ("_actor", "_critic")]
    if args.ckpt.load_enable and states[0].exists():
        earlier = log.description() if log.run.exists() else description
        changed = [key for key in ("penalty", "reward_model", "policy") if earlier[key] != description[key]]
        require(
            not changed,
            f"the run in {log.folder} has another {' and '.join(changed)}. To go on from it with new settings, "
            f"choose another --ckpt.output_dir and pass --ckpt.path {args.ckpt.path}",
        )
        return
    has_samples = log.samples.exists() and log.samples.stat().st_size
    has_results = (log.folder / "config.json").exists() or states[0].exists()
    require(
        config.ckpt.overwrite or not (has_results or (has_samples and not args.ckpt.load_enable)),
        f"{log.folder} holds another run. Choose another --ckpt.output_dir, or pass --ckpt.overwrite to replace it"
        + (", or --ckpt.load_enable to resume it" if states[0].exists() else ""),
    )
    if config.ckpt.overwrite:
        for folder in filter(Path.exists, [*states, log.folder / "tensorboard"]):
            shutil.rmtree(folder)
