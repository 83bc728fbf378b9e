"""Chooses the memory settings and worker counts that the user did not set, so that a run fits the available GPUs."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from openrlhf_purm.errors import UserError
from openrlhf_purm.memory.gpus import GIB, Gpus, refusal
from openrlhf_purm.ppo.plan import memory
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.plan import Plan

log = logging.getLogger(__name__)

FLAGS = {
    "engines_sleep": "--vllm.enable_sleep",
    "recompute": "--actor.gradient_checkpointing_enable",
    "zero_stage": "--ds.zero_stage",
    "optimizers_sleep": "--ds.enable_sleep",
    "adam_offload": "--ds.adam_offload",
    "reference_offload": "--ref.offload",
    "engine_share": "--vllm.gpu_memory_utilization",
    "lora_rank": "--ds.lora.rank",
}
"""Maps each setting that may be chosen or suggested to its OpenRLHF flag."""
SEQUENCES = 32
"""An engine should have room for this many of the longest sequences, or rollouts are slow."""
ADVISED_RANK = 32


def with_workers(config: PPOConfig, shared_gpus: int, most: int | None) -> PPOConfig:
    """Sets default worker counts. If gold or a judge shares the GPUs, the reward model gets only half of them."""
    gold, judge = (
        bool(one.count and one.joins_group and one.share(colocated=True)) for one in (config.gold, config.judge)
    )
    half = max(1, shared_gpus // 2)
    if config.reward.joins_group and not config.reward.num_workers:
        count = min(most or shared_gpus, half if gold or judge else shared_gpus)
        config = replace(config, reward=replace(config.reward, num_workers=count))
    if gold and not (config.gold.num_workers or config.gold.is_file):
        config = replace(config, gold=replace(config.gold, num_workers=max(1, half - judge)))
    return config


def fitted(plan: Plan, gpus: Gpus, given: Collection[str]) -> Plan:
    """Returns the plan with settings that fit the GPUs. `given` names the settings that the user chose.

    If the run cannot fit, it raises an error that suggests flags with which it would.
    """
    *_, chosen = _until_it_fits(plan, gpus, given)
    if problem := _problem(chosen, gpus):
        raise UserError(refusal(problem, _cure(plan, gpus)))
    gpus.warn_if_tight(memory.worst(chosen, gpus))
    if flags := _flags(chosen, plan):
        log.info(f"chosen to fit GPUs of {gpus.size / GIB:.0f} GiB: {flags}")
    return chosen


def _until_it_fits(plan: Plan, gpus: Gpus, given: Collection[str]) -> Iterator[Plan]:
    """Yields plans that turn on one more memory saving each, the cheapest first, until one fits."""
    savings: dict[str, Any] = {
        "engines_sleep": plan.colocate_all and not plan.asynchronous,
        "recompute": True,
        "zero_stage": 3,
        "optimizers_sleep": plan.colocate_all,
        "adam_offload": True,
        "reference_offload": bool(plan.reference_ranks),
    }
    for name, value in savings.items():
        if value and name not in given:
            plan = _with(plan, **{name: value})
        yield (shared := plan if "engine_share" in given else _with(plan, engine_share=memory.free_share(plan, gpus)))
        if _has_room(shared, gpus, 1 if "engine_share" in given else SEQUENCES):
            return


def _has_room(plan: Plan, gpus: Gpus, sequences: int) -> bool:
    return gpus.hold(memory.worst(plan, gpus)) and plan.sizes.engine_share * gpus.size >= memory.engine_need(
        plan, sequences
    )


def _problem(plan: Plan, gpus: Gpus) -> str | None:
    need = memory.engine_need(plan, sequences=1)
    enough = _with(plan, engine_share=max(plan.sizes.engine_share, need / gpus.size))
    if not gpus.hold(phases := memory.worst(enough, gpus), share=1):
        return gpus.too_small(phases)
    if (share := plan.sizes.engine_share) * gpus.size < need:
        return f"leaves an engine {share * gpus.size / GIB:.0f} GiB, and it needs {need / GIB:.0f}"
    return None


def _cure(plan: Plan, gpus: Gpus) -> str | None:
    """Returns flags with which the run would fit, or None.

    It tries, in order: overriding the user's memory settings; also using micro-batches of one sequence and one worker
    per model; and then also either LoRA or an estimator without a critic.
    """
    small = _with(plan, **dict.fromkeys(("scoring_tokens", "update_tokens"), plan.sizes.max_len))
    one_each = {
        name: replace(workers, num_workers=1, batch_tokens=4096) for name, workers in plan.config.workers.items()
    }
    small = replace(small, config=replace(plan.config, **one_each))  # type: ignore[arg-type]
    singly = f"--train.micro_batch_size 1 --train.max_tokens_per_gpu {plan.sizes.max_len} --rollout.micro_batch_size 1 "
    singly += f"--rollout.max_tokens_per_gpu {plan.sizes.max_len}"
    singly += "".join(
        f" --{name}.num_workers 1 --{name}.batch_tokens 4096" for name in one_each if one_each[name].count
    )
    adapted = _with(small, lora_rank=plan.sizes.lora_rank or ADVISED_RANK)
    no_critic = replace(small, critic=None, critic_ranks=None), f"{singly} --algo.advantage.estimator reinforce"
    for start, flags in ((plan, ""), (small, singly), (adapted, singly), no_critic):
        *_, cured = _until_it_fits(start, gpus, given=())
        if _has_room(cured, gpus, sequences=1):
            return f"{_flags(cured, plan)} {flags}".strip()
    return None


def _with(plan: Plan, **sizes: Any) -> Plan:
    return replace(plan, sizes=replace(plan.sizes, **sizes))


def _flags(plan: Plan, before: Plan) -> str:
    changed = {
        flag: getattr(plan.sizes, name)
        for name, flag in FLAGS.items()
        if getattr(plan.sizes, name) != getattr(before.sizes, name)
    }
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in changed.items())
