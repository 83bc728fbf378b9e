"""How many GPUs a run needs, and whether a cluster has them. Ray itself would wait for ever for one that is missing."""

from dataclasses import dataclass
from math import ceil, lcm
from typing import Any

from openrlhf_purm.errors import require
from openrlhf_purm.ppo.config import PPOConfig

_STOCK_SHARE = 0.2
"""What each of OpenRLHF's actors takes of a shared GPU."""


@dataclass(frozen=True)
class Node:
    gpus: float
    cpus: float
    labels: dict[str, str]


def gpus_needed(config: PPOConfig, args: Any) -> dict[str, int]:
    """The whole GPUs of each part."""

    def size(group: Any) -> int:
        return group.num_nodes * group.num_gpus_per_node

    shared = args.train.colocate_all
    reference = args.algo.kl.init_coef > 0 and not (shared or args.train.colocate_actor_ref)
    engines = args.train.async_enable or not shared
    alone = [workers for workers in (config.reward, config.gold) if not (shared and workers.joins_group)]
    gpus = {
        "policy": size(args.actor),
        "reference": size(args.ref) * reference,
        "critic": size(args.critic) * bool(args.critic.model_name_or_path and not shared),
        "engines": args.vllm.num_engines * args.vllm.tensor_parallel_size * engines,
        "reward and gold": _whole_gpus([w.share(colocated=False) for w in alone for _ in range(w.count)]),
    }
    return {part: count for part, count in gpus.items() if count}


def _whole_gpus(shares: list[float]) -> int:
    """A share cannot span two GPUs."""
    free = [1.0] * sum(map(ceil, shares))
    for share in shares:
        _take(free, share)
    return sum(left < 1 for left in free)


def check_sharing(config: PPOConfig, args: Any) -> None:
    require(
        not args.train.colocate_critic_reward,
        "--train.colocate_critic_reward does not place our workers. "
        "Use --train.colocate_all or --reward.gpus_per_worker",
    )
    if not (args.train.colocate_all or args.train.colocate_actor_ref):
        return
    gpus = args.actor.num_nodes * args.actor.num_gpus_per_node
    has_reference, has_critic = args.algo.kl.init_coef > 0, bool(args.critic.model_name_or_path)
    for role, present in (("ref", has_reference), ("critic", has_critic and args.train.colocate_all)):
        group = getattr(args, role)
        require(
            not present
            or (group.num_nodes, group.num_gpus_per_node) == (args.actor.num_nodes, args.actor.num_gpus_per_node),
            f"to share the policy's GPUs, --{role}.num_nodes and --{role}.num_gpus_per_node must equal --actor's",
        )
    if not args.train.colocate_all:
        return
    require(
        args.train.async_enable or args.vllm.num_engines * args.vllm.tensor_parallel_size == gpus,
        f"under --train.colocate_all, --vllm.num_engines × --vllm.tensor_parallel_size must be {gpus}, as for --actor",
    )
    stock = _STOCK_SHARE * (1 + (not args.train.async_enable) + has_reference + has_critic)
    taken = [stock] * gpus
    for workers in (config.reward, config.gold):
        for bundle in workers.bundles(gpus):
            taken[bundle] += workers.share(colocated=True)
    require(
        round(max(taken), 6) <= 1,
        f"--train.colocate_all leaves {1 - stock:.1f} of each GPU for reward and gold workers. "
        "Lower their num_workers or gpus_per_worker",
    )


def shortage(config: PPOConfig, args: Any, nodes: list[Node]) -> str | None:
    """Why the run does not fit on these nodes."""
    parts = gpus_needed(config, args)
    needed, found = sum(parts.values()), sum(node.gpus for node in nodes)
    if found < needed:
        listing = ", ".join(f"{part} {count}" for part, count in parts.items())
        return (
            f"this run needs {needed} GPUs ({listing}), and there are {found:g}. "
            "Lower --actor.num_gpus_per_node and its like, or share GPUs with --train.colocate_all, or with "
            "--reward.gpus_per_worker 0.5 --gold.gpus_per_worker 0.5"
        )
    cpus, found = needed - parts.get("reward and gold", 0) + 1, sum(node.cpus for node in nodes)
    if found < cpus:
        return f"this run needs {cpus} CPUs, one for the trainer and each GPU of OpenRLHF's, and there are {found:g}"
    free = [(node, [1.0] * int(node.gpus)) for node in nodes]
    both = {"reward": config.reward, "gold": config.gold}
    for name in sorted(both, key=lambda name: not both[name].labels):  # Those that can go anywhere go last.
        workers, share = both[name], both[name].share(colocated=False)
        allowed = [gpus for node, gpus in free if workers.labels.items() <= node.labels.items()]
        alone = not (args.train.colocate_all and workers.joins_group)
        if alone and not all(any(_take(gpus, share) for gpus in allowed) for _ in range(workers.count)):
            where = f"nodes labelled {workers.node_label}" if workers.node_label else "nodes"
            return f"the {where} have no room for {workers.count} {name} workers of {share:g} GPUs each"
    return None


def _take(free: list[float], share: float) -> bool:
    """Takes one worker's share from what is free of a node's GPUs, if it is there."""
    each = min(share, 1)
    chosen = [index for index, left in enumerate(free) if round(left - each, 6) >= 0][: ceil(share)]
    if len(chosen) < ceil(share):
        return False
    for index in chosen:
        free[index] -= each
    return True


def batch_unit(args: Any) -> int:
    """A step's samples must be a multiple of this, or some ranks get less to do and the others wait for ever."""
    groups = [args.actor]
    groups += [args.ref] if args.algo.kl.init_coef > 0 else []
    groups += [args.critic] if args.critic.model_name_or_path else []
    copies = args.ds.ring_attn_size * args.ds.tensor_parallel_size
    ranks = lcm(*(max(1, group.num_nodes * group.num_gpus_per_node // copies) for group in groups))
    micro = 1 if args.train.dynamic_batch_enable or ranks == 1 else args.rollout.micro_batch_size
    return lcm(ranks * micro, args.rollout.n_samples_per_prompt)
