"""Rejects OpenRLHF flags that would make a run fail late or train on the wrong reward."""

from typing import Any

from openrlhf_purm.errors import require
from openrlhf_purm.ppo.plan.plan import Plan


def check_flags(args: Any, plan: Plan, cuda: bool) -> None:
    require(
        not args.train.colocate_critic_reward,
        "--train.colocate_critic_reward has no effect on the reward workers of `purm ppo`. Use --train.colocate_all "
        "or --reward.gpus_per_worker",
    )
    own_reward = plan.own_executor or plan.own_reward_urls
    coefficient = args.reward.stop_properly_penalty_coef
    require(
        coefficient is None or not 0 <= coefficient < 1,
        "--reward.stop_properly_penalty_coef in [0, 1) multiplies the reward, so a cut-off answer with a negative "
        "reward would gain. Give a negative value, which replaces the reward",
    )
    require(
        not args.algo.dynamic_filtering_enable or own_reward or args.algo.dynamic_filtering_range != (0, 1),
        "--algo.dynamic_filtering_enable keeps scores in (0, 1) by default, but the reward model's scores are "
        "centred on 0 and unbounded. Set --algo.dynamic_filtering_range",
    )
    require(
        not (args.ds.lora.rank and (args.ds.load_in_4bit or args.ds.tensor_parallel_size > 1)),
        "a LoRA policy's weights cannot be merged for the engines under --ds.load_in_4bit or --ds.tensor_parallel_size",
    )
    require(
        not (args.ckpt.load_enable and args.ckpt.disable_ds),
        "--ckpt.load_enable resumes from DeepSpeed's checkpoints, so leave out --ckpt.disable_ds",
    )
    require(
        not args.data.max_images_per_prompt,
        "the reward models read text only, so leave out --data.max_images_per_prompt",
    )
    require(args.vllm.num_engines > 0, "--vllm.num_engines must be positive")
    samples = args.rollout.batch_size * args.rollout.n_samples_per_prompt
    require(
        args.train.batch_size <= samples,
        f"--train.batch_size {args.train.batch_size} is more than the {samples} samples of a step "
        "(--rollout.batch_size × --rollout.n_samples_per_prompt)",
    )
    require(
        samples % plan.batch_unit == 0,
        f"a step's {samples} samples must be a multiple of {plan.batch_unit}, so that every rank gets the same number "
        "of micro-batches. Change --rollout.batch_size or --rollout.micro_batch_size",
    )
    require(
        (args.rollout.max_new_tokens or 0) < args.data.max_len,
        "--rollout.max_new_tokens must be less than --data.max_len, which counts the prompt and the response together",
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
