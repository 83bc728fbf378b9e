"""Translates between a plan's sizes and OpenRLHF's flags."""

import argparse
from functools import reduce
from math import ceil
from typing import Any

from openrlhf_purm.memory.gpus import Gpus
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.plan import Sizes
from openrlhf_purm.ppo.plan.sizing import FLAGS

_ROLES = ("actor", "ref", "critic")


def placement_flags(config: PPOConfig, flags: list[str], gpus: Gpus) -> list[str]:
    """Returns default placement flags. If the user gave no GPU counts, all the models share all the GPUs.

    Under --train.colocate_all, the other models' GPU counts default to the policy's.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in (
        *(f"{role}.{size}" for role in _ROLES for size in ("num_nodes", "num_gpus_per_node")),
        "vllm.num_engines",
    ):
        parser.add_argument(f"--{flag}", type=int)
    parser.add_argument("--vllm.tensor_parallel_size", type=int, dest="split", default=1)
    try:
        sizes = vars(parser.parse_known_args(flags)[0])
    except argparse.ArgumentError:  # OpenRLHF's own parser will say what is wrong.
        return []
    split, apart = max(1, sizes.pop("split")), any(sizes.values()) or "--train.colocate_actor_ref" in flags
    if "--train.async_enable" in flags or (apart and "--train.colocate_all" not in flags):
        return []
    own = ceil(sum(one.count * one.share(colocated=False) for one in config.workers.values() if not one.joins_group))
    # A power of two divides the usual batch sizes.
    nodes, per_node = (1 << (max(1, n).bit_length() - 1) for n in (gpus.nodes, gpus.per_node - ceil(own / gpus.nodes)))
    if sizes["actor.num_nodes"] or sizes["actor.num_gpus_per_node"]:
        nodes, per_node = sizes["actor.num_nodes"] or 1, sizes["actor.num_gpus_per_node"] or per_node
    each = " ".join(f"--{role}.num_nodes {nodes} --{role}.num_gpus_per_node {per_node}" for role in _ROLES)
    return f"--train.colocate_all --vllm.num_engines {max(1, nodes * per_node // split)} {each}".split()


def read_sizes(args: Any) -> Sizes:
    def tokens(group: Any) -> int:
        count = (
            group.max_tokens_per_gpu if args.train.dynamic_batch_enable else group.micro_batch_size * args.data.max_len
        )
        return max(count, args.data.max_len) // args.ds.ring_attn_size

    return Sizes(
        **{name: getattr(*_place(args, flag)) for name, flag in FLAGS.items()},
        max_len=args.data.max_len,
        scoring_tokens=tokens(args.rollout),
        update_tokens=tokens(args.train),
        engine_split=args.vllm.tensor_parallel_size,
        tensor_split=args.ds.tensor_parallel_size,
    )


def write_sizes(args: Any, sizes: Sizes) -> None:
    for name, flag in FLAGS.items():
        setattr(*_place(args, flag), getattr(sizes, name))


def _place(args: Any, flag: str) -> tuple[Any, str]:
    *groups, name = flag.removeprefix("--").split(".")
    return reduce(getattr, groups, args), name
