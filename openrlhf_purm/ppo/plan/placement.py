"""Counts the GPUs that a run needs and checks that the cluster has them. Ray would wait forever for a missing GPU."""

from dataclasses import dataclass
from math import ceil

from openrlhf_purm.errors import require
from openrlhf_purm.ppo.plan.plan import Plan

_STOCK_SHARE = 0.2
"""The fraction of a shared GPU that each of OpenRLHF's actors reserves in Ray."""


@dataclass(frozen=True)
class Node:
    gpus: float
    cpus: float
    labels: dict[str, str]


def gpus_needed(plan: Plan) -> dict[str, int]:
    """Returns the number of whole GPUs that each part of the run needs."""
    shared, reference, critic = plan.colocate_all, plan.reference_ranks, plan.critic_ranks
    alone = [workers for workers in plan.config.workers.values() if not (shared and workers.joins_group)]
    gpus = {
        "policy": plan.policy_ranks.total,
        "reference": reference.total if reference and not (shared or plan.colocate_reference) else 0,
        "critic": critic.total if critic and not shared else 0,
        "engines": plan.engine_gpus if plan.asynchronous or not shared else 0,
        "reward and gold": _whole_gpus([w.share(colocated=False) for w in alone for _ in range(w.count)]),
    }
    return {part: count for part, count in gpus.items() if count}


def _whole_gpus(shares: list[float]) -> int:
    """Returns how many GPUs these fractional shares need, given that a fraction cannot be split across two GPUs."""
    free = [1.0] * sum(map(ceil, shares))
    for share in shares:
        _take(free, share)
    return sum(left < 1 for left in free)


def check_sharing(plan: Plan) -> None:
    if not (plan.colocate_all or plan.colocate_reference):
        return
    for role, ranks in (("ref", plan.reference_ranks), ("critic", plan.colocate_all and plan.critic_ranks)):
        require(
            not ranks or ranks == plan.policy_ranks,
            f"to share the policy's GPUs, --{role}.num_nodes and --{role}.num_gpus_per_node must equal --actor's",
        )
    if not plan.colocate_all:
        return
    gpus = plan.policy_ranks.total
    require(
        plan.asynchronous or plan.engine_gpus == gpus,
        f"under --train.colocate_all, --vllm.num_engines × --vllm.tensor_parallel_size must be {gpus}, as for --actor",
    )
    stock = _STOCK_SHARE * (1 + (not plan.asynchronous) + bool(plan.reference_ranks) + bool(plan.critic_ranks))
    taken = [stock] * gpus
    for workers in plan.config.workers.values():
        for bundle in workers.bundles(gpus):
            taken[bundle] += workers.share(colocated=True)
    require(
        round(max(taken), 6) <= 1,
        f"--train.colocate_all leaves {1 - stock:.1f} of each GPU for reward and gold workers. "
        "Lower their num_workers or gpus_per_worker",
    )


def shortage(plan: Plan, nodes: list[Node]) -> str | None:
    """Returns the reason that the run does not fit on these nodes, or None if it fits."""
    parts, config = gpus_needed(plan), plan.config
    needed, found = sum(parts.values()), sum(node.gpus for node in nodes)
    if found < needed:
        listing = ", ".join(f"{part} {count}" for part, count in parts.items())
        return (
            f"this run needs {needed} GPUs ({listing}), and there are {found:g}. To let the models share the "
            "available GPUs, leave out --actor.num_gpus_per_node, --vllm.num_engines and the other GPU counts. Or "
            "lower those counts, or add --reward.gpus_per_worker 0.5 --gold.gpus_per_worker 0.5"
        )
    cpus, found = needed - parts.get("reward and gold", 0) + 1, sum(node.cpus for node in nodes)
    if found < cpus:
        return (
            f"this run needs {cpus} CPUs (one for the trainer, and one for each GPU that OpenRLHF uses), and there "
            f"are {found:g}"
        )
    free = [(node, [1.0] * int(node.gpus)) for node in nodes]
    for name in sorted(
        config.workers, key=lambda name: not config.workers[name].labels
    ):  # Place the workers that need labelled nodes first.
        workers, share = config.workers[name], config.workers[name].share(colocated=False)
        allowed = [gpus for node, gpus in free if workers.labels.items() <= node.labels.items()]
        alone = not (plan.colocate_all and workers.joins_group)
        if alone and not all(any(_take(gpus, share) for gpus in allowed) for _ in range(workers.count)):
            where = f"nodes labelled {workers.node_label}" if workers.node_label else "nodes"
            return f"the {where} have no room for {workers.count} {name} workers of {share:g} GPUs each"
    return None


def _take(free: list[float], share: float) -> bool:
    """Subtracts one worker's share from a node's free GPU fractions. Returns False if it does not fit."""
    each = min(share, 1)
    chosen = [index for index, left in enumerate(free) if round(left - each, 6) >= 0][: ceil(share)]
    if len(chosen) < ceil(share):
        return False
    for index in chosen:
        free[index] -= each
    return True
