"""Estimates each GPU's peak memory in each phase of a PPO step."""

from collections import Counter
from dataclasses import replace
from math import ceil, floor
from typing import NamedTuple

import torch

from openrlhf_purm.memory.footprint import Footprint
from openrlhf_purm.memory.gpus import GIB, PROCESS, USABLE, Gpus, Phases
from openrlhf_purm.memory.zero import Zero
from openrlhf_purm.model.checkpoint import read_config
from openrlhf_purm.ppo.plan.config import Workers
from openrlhf_purm.ppo.plan.plan import Plan, Ranks
from openrlhf_purm.reward.config import GoldConfig

PHASES = ("rollout", "scoring", "update")
"""In rollout, the engines generate and the reward model scores. In scoring, the policy, the reference and the critic
run forward passes. In update, the policy and the critic train."""
SLEEPING_ENGINE = 1.5 * GIB
"""The memory that a sleeping vLLM engine still holds, for its process and its CUDA graphs."""
ENGINE_TOKENS, ENGINE_SEQUENCES = 8192, 1024
"""The most tokens and sequences that vLLM processes in one batch on a large GPU."""


class Part(NamedTuple):
    """The GPU memory of one process, in bytes."""

    always: float
    working: dict[str, float]
    """The memory that it needs in addition to `always`, for each phase in which it is active."""
    takes_turns: bool = False
    """Whether, during the update, it runs only while the other such processes on its GPU are idle. During scoring, the
    policy, the reference and the critic always take turns."""


def peaks(plan: Plan, gpus: Gpus) -> dict[str, Phases]:
    """Returns the peak per phase for each group of GPUs that hold the same models. The key lists those models."""
    parts = _parts(plan, gpus)
    return {
        f"{count} with {', '.join(names)}": {phase: _peak(names, parts, phase) for phase in PHASES}
        for names, count in Counter(_placement(plan)).items()
    }


def worst(plan: Plan, gpus: Gpus) -> Phases:
    kinds = peaks(plan, gpus).values()
    return {phase: max(kind[phase] for kind in kinds) for phase in PHASES}


def engine_need(plan: Plan, sequences: int) -> float:
    """Returns the bytes per GPU that an engine needs to hold this many sequences of the maximum length."""
    model, sizes = Footprint(plan.policy), plan.sizes
    cache = sequences * sizes.max_len * model.cache_per_token
    sampling = ENGINE_SEQUENCES * model.config.vocab_size * 12
    return (_policy_bytes(plan) + cache) / sizes.engine_split + ENGINE_TOKENS * model.per_token() + sampling


def free_share(plan: Plan, gpus: Gpus) -> float:
    """Returns the fraction of a GPU left for an engine. vLLM takes a fraction of total memory, not of free memory."""
    without = peaks(replace(plan, sizes=replace(plan.sizes, engine_share=0)), gpus)
    phases = ["rollout"] if plan.sizes.engines_sleep else PHASES
    taken = max(kind[phase] for name, kind in without.items() if "engine" in name for phase in phases)
    return max(0, floor(100 * (USABLE - taken / gpus.size))) / 100


def _peak(names: tuple[str, ...], parts: dict[str, Part], phase: str) -> float:
    def waits(name: str) -> bool:
        return parts[name].takes_turns or (phase == "scoring" and name in ("policy", "reference", "critic"))

    in_turn = max((parts[name].working.get(phase, 0) for name in names if waits(name)), default=0)
    return in_turn + sum(
        parts[name].always + (0 if waits(name) else parts[name].working.get(phase, 0)) for name in names
    )


def _placement(plan: Plan) -> list[tuple[str, ...]]:
    """Returns the names of the processes on each GPU."""
    shared, alone = [["policy"] for _ in range(plan.policy_ranks.total)], []
    others = {
        "reference": (
            plan.reference_ranks and plan.reference_ranks.total,
            plan.colocate_all or plan.colocate_reference,
        ),
        "critic": (plan.critic_ranks and plan.critic_ranks.total, plan.colocate_all),
        "engine": (plan.engine_gpus, plan.colocate_all and not plan.asynchronous),
    }
    for name, (count, shares) in others.items():
        for names in shared if count and shares else ():
            names.append(name)
        alone += [] if shares else [[name] for _ in range(count or 0)]
    left = 0.0
    for name, workers in plan.config.workers.items():
        share = workers.share(plan.colocate_all)
        if share and plan.colocate_all and workers.joins_group:
            for bundle in workers.bundles(len(shared)):
                shared[bundle].append(name)
        for _ in range(workers.count * ceil(share) * (not (plan.colocate_all and workers.joins_group))):
            if round(left - share, 6) < 0:
                alone, left = [*alone, []], 1.0
            alone[-1].append(name)
            left -= share
    return list(map(tuple, shared + alone))


def _parts(plan: Plan, gpus: Gpus) -> dict[str, Part]:
    sizes, config = plan.sizes, plan.config
    share = sizes.engine_share * gpus.size
    engine = Part(SLEEPING_ENGINE + share, {})
    if sizes.engines_sleep:  # The engine's weights are loaded again to receive the new ones, at the end of the update.
        awake = {"rollout": share, "update": _policy_bytes(plan) / sizes.engine_split}
        engine = Part(SLEEPING_ENGINE, awake, takes_turns=sizes.optimizers_sleep)
    parts = {
        "engine": engine,
        "policy": _learner(plan, plan.policy, plan.policy_ranks, has_logits=True),
        "reward": _worker(config.reward, list(config.reward.models.values()), ("rollout",)),
        "gold": _worker(config.gold, _model_of(config.gold), ("scoring", "update")),
        "judge": _worker(config.judge, _model_of(config.judge), PHASES),
    }
    if plan.critic and plan.critic_ranks:
        parts["critic"] = _learner(plan, plan.critic, plan.critic_ranks, has_logits=False)
    if plan.reference_ranks:
        zero = Zero(_policy_bytes(plan) / 2, 0, sizes.zero_stage, plan.reference_ranks.total)
        reading = {"scoring": zero.gathered + _reading(plan, Footprint(plan.policy), has_logits=True)}
        parts["reference"] = Part(
            PROCESS + (0 if sizes.reference_offload and sizes.zero_stage == 3 else zero.weights), reading
        )
    return parts


def _policy_bytes(plan: Plan) -> int:
    model = Footprint(plan.policy)
    return 2 * (model.parameters + model.output_layer)


def _reading(plan: Plan, model: Footprint, has_logits: bool) -> float:
    """Returns a forward pass's bytes. A logit takes 6 bytes, because OpenRLHF keeps it in both 16 and 32 bits."""
    return plan.sizes.scoring_tokens * max(model.per_token(), has_logits * 6 * model.config.vocab_size)


def _learner(plan: Plan, name: str, ranks: Ranks, has_logits: bool) -> Part:
    model, sizes = Footprint(name), plan.sizes
    parameters = model.parameters + has_logits * model.output_layer
    trained = model.trained(sizes.lora_rank) if sizes.lora_rank else parameters
    split = sizes.tensor_split
    zero = Zero(parameters / split, trained / split, sizes.zero_stage, ranks.total // split, sizes.adam_offload)
    per_token = model.per_token(True, sizes.recompute, sizes.lora_rank) + has_logits * 10 * model.config.vocab_size
    update = max(sizes.update_tokens * per_token + zero.in_backward + 2 * model.largest_weight, zero.in_step)
    asleep = zero.optimizer if sizes.optimizers_sleep else 0
    working = {"scoring": zero.gathered + _reading(plan, model, has_logits), "update": asleep + update}
    return Part(PROCESS + zero.weights + zero.optimizer - asleep, working, takes_turns=sizes.optimizers_sleep)


def _model_of(scorer: GoldConfig) -> list[str]:
    """Returns the model to plan memory for, if any. The memory that a Python file uses is unknown, so it is
    left out."""
    return (
        [scorer.model_name_or_path] if scorer.model_name_or_path and not (scorer.is_file or scorer.is_endpoint) else []
    )


def _worker(workers: Workers, names: list[str], phases: tuple[str, ...]) -> Part:
    models = [Footprint(name, torch.float32 if workers.dtype == "fp32" else torch.bfloat16) for name in names]
    weights = sum(_backbones(model.name) * model.parameters * model.dtype.itemsize for model in models)
    # A pass may hold up to twice `batch_tokens`, to avoid computing a shared prompt again.
    activations = 2 * (workers.batch_tokens or 16384) * max((model.per_token() for model in models), default=0)
    return Part(PROCESS + weights / max(1, workers.share(colocated=False)), dict.fromkeys(phases, activations))


def _backbones(name: str) -> int:
    saved = read_config(name)
    return saved["options"]["members"] if saved.get("method") == "ensemble" else 1
