"""How many GPUs a run needs, and whether a cluster has them. Ray itself would wait for ever for one that is missing."""

from dataclasses import dataclass
from math import ceil
from typing import Any

from openrlhf_purm.errors import require
from openrlhf_purm.ppo.config import PPOConfig, Workers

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
    taken: list[float] = []
    for share in filter(None, shares):
        fitting = [index for index, used in enumerate(taken) if round(used + share, 6) <= 1]
        if fitting:
            taken[fitting[0]] += share
        else:
            taken.append(share)
    return sum(ceil(round(used, 6)) for used in taken)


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
            "Lower --actor.num_gpus_per_node and its like, or share GPUs with --train.colocate_all"
        )
    cpus, found = needed - parts.get("reward and gold", 0) + 1, sum(node.cpus for node in nodes)
    if found < cpus:
        return f"this run needs {cpus} CPUs, one for the trainer and each GPU of OpenRLHF's, and there are {found:g}"
    for name, workers in (("reward", config.reward), ("gold", config.gold)):
        if workers.count and not (args.train.colocate_all and workers.joins_group) and not _fit(workers, nodes):
            where = f"nodes labelled {workers.node_label}" if workers.node_label else "nodes"
            return f"the {where} have no room for {workers.count} {name} workers of {workers.share(False):g} GPUs each"
    return None


def _fit(workers: Workers, nodes: list[Node]) -> bool:
    share = workers.share(colocated=False)
    allowed = [node.gpus for node in nodes if workers.labels.items() <= node.labels.items()]
    if not share:
        return bool(allowed)
    return sum(gpus // share if share > 1 else gpus * int(1 / share) for gpus in allowed) >= workers.count
