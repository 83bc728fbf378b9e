"""The reward for TRL's `GRPOTrainer` and `RLOOTrainer`: `reward_funcs=[reward_function("path/to/rm")]`."""

import base64
from collections.abc import Callable
from statistics import fmean
from typing import Any

import safetensors.torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers.utils import get_json_schema

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.reward.in_process import PenalizedReward

_STATE = "openrlhf_purm"


def reward_function(path: Any, gold: Any = None, **penalty: Any) -> Callable[..., list[float]]:
    """Returns a reward function for TRL. The arguments are those of `PenalizedReward`.

    Each batch of completions that is trained on counts as one step for a stateful penalty.
    """
    reward = PenalizedReward(path, gold, **penalty)
    pipeline = reward.pipeline
    key = f"{_STATE}_{pipeline.fingerprint[:8]}"

    def purm(
        prompts: list[Any], completions: list[Any], trainer_state: Any = None, log_metric: Any = None, **columns: Any
    ) -> list[float]:
        trainer: Any = getattr(log_metric, "__self__", None)  # TRL does not otherwise say whether it is evaluating.
        samples = _samples(prompts, completions, columns, trainer)
        # transformers saves this dictionary in each checkpoint, and restores it.
        saved = getattr(trainer_state, "stateful_callbacks", {})
        if key in saved and not pipeline.steps:
            pipeline.load_state_dict(safetensors.torch.load(base64.b64decode(saved[key])))

        # Every rank rewards the whole step in the same way, so their states stay equal.
        rank = PartialState().process_index
        everyones = gather_object([(rank, item) for item in reward.score(samples)])
        scored = [item for _, item in everyones]
        rewards = pipeline(scored) if trainer and not trainer.model.training else pipeline.step(scored)
        rewards = reward.with_gold(samples, [r for r, (by, _) in zip(rewards, everyones, strict=True) if by == rank])
        if pipeline.follows_run:
            saved[key] = base64.b64encode(safetensors.torch.save(pipeline.state_dict())).decode()

        figures = [one.figures() for one in rewards]
        for name in sorted(set().union(*figures) - {"reward"}) if log_metric else ():
            log_metric(name, fmean(one[name] for one in figures if name in one))
        return [one.reward for one in rewards]

    return purm


def _samples(prompts: list[Any], completions: list[Any], columns: dict[str, Any], trainer: Any) -> list[Sample]:
    shared = [get_json_schema(tool) if callable(tool) else tool for tool in getattr(trainer, "tools", None) or ()]
    tools = columns.get("tools") or [shared] * len(prompts)
    finished = [True] * len(prompts)
    if trainer:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        stops = {tokenizer.eos_token_id, *tokenizer.all_special_ids}
        limit = trainer.args.max_completion_length or float("inf")
        finished = [len(ids) < limit or ids[-1] in stops for ids in columns["completion_ids"]]
    return list(map(make_sample, prompts, map(_up_to_the_last_answer, completions), tools, finished))


def _up_to_the_last_answer(completion: Any) -> Any:
    while isinstance(completion, list) and len(completion) > 1 and completion[-1]["role"] != "assistant":
        completion = completion[:-1]
    return completion
