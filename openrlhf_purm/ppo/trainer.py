"""OpenRLHF's trainers, with the run's one penalty, its gold and its sample log."""

import logging
from dataclasses import asdict
from functools import cache
from math import ceil
from typing import Any

import ray
import torch
from openrlhf.trainer import ppo_trainer, ppo_trainer_async
from openrlhf.utils.utils import get_tokenizer

from openrlhf_purm.data.tokenized import chunks
from openrlhf_purm.errors import first_line, require
from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.model.checkpoint import read_calibration
from openrlhf_purm.ppo.door import Door, Scored
from openrlhf_purm.reward.penalty import Penalty, Reward
from openrlhf_purm.reward.sample_log import LOGGED, Line, SampleLog, means

log = logging.getLogger(__name__)

_STATE = "purm_penalty"


class PenaltyMixin:
    """Sees exactly the samples that are trained on, so evaluation never moves a penalty that follows the run."""

    args: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        log_to_stderr()
        self.door = Door.find()
        config = self.door.config
        self.penalty = Penalty(read_calibration(config.reward.model_name_or_path), config.penalty)
        self.sample_log = SampleLog(config.ckpt.output_dir)
        require(self.sample_log.run.exists(), "--ckpt.output_dir must be on a disk that every node shares")

    def train_step(self, rollout_samples: list[Any], global_step: int) -> tuple[dict[str, Any], int]:
        scored: list[Scored] = [experience.labels[0] for experience in rollout_samples]
        gold_calls = self._start_gold(scored)  # Gold works while the policy is updated.

        scores = [item.score for item in scored]
        self.penalty.observe(scores)
        lines = [self._line(global_step + 1, *both) for both in zip(scored, self.penalty(scores), strict=True)]
        for experience, item, line in zip(rollout_samples, scored, lines, strict=True):
            experience.labels = [item.label]
            experience.rewards = torch.tensor([line["reward"]])
            experience.info["reward"] = experience.rewards.clone()

        status, global_step = super().train_step(rollout_samples, global_step)  # type: ignore[misc]

        self._collect_gold(gold_calls, lines)
        self.sample_log.append(lines)
        figures = means(lines, [*LOGGED, "rule_reward"])
        figures["cut_rate"] = sum(bool(score.prompt_cut or score.response_cut) for score in scores) / len(scores)
        log.info(f"step {global_step}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
        return figures | status | {"reward_wait_seconds": max(item.wait for item in scored)}, global_step

    def _line(self, step: int, item: Scored, reward: Reward) -> Line:
        prompt = item.sample.prompt
        line = {
            "step": step,
            "prompt": prompt[0].content if len(prompt) == 1 else [message._asdict() for message in prompt],
            "response": item.sample.response,
            **asdict(reward),
        }
        if item.rule_reward is not None:
            line["rule_reward"] = item.rule_reward
            line["reward"] += self.door.config.reward.rule_weight * item.rule_reward
        return line

    def _start_gold(self, scored: list[Scored]) -> list[tuple[list[int], Any]]:
        """Sends whole prompts, evenly spaced: the first to finish have the shortest responses."""
        workers = self.door.gold_workers
        prompts = list(chunks(range(len(scored)), self.args.rollout.n_samples_per_prompt))
        count = ceil(self.door.config.gold.fraction * len(prompts))
        chosen = [prompts[int((number + 0.5) * len(prompts) / count)] for number in range(count)]
        shares = [
            [index for prompt in chosen[first :: len(workers)] for index in prompt] for first in range(len(workers))
        ]
        return [
            (share, worker.score.remote([scored[index].sample for index in share]))
            for share, worker in zip(shares, workers, strict=True)
        ]

    def _collect_gold(self, calls: list[tuple[list[int], Any]], lines: list[Line]) -> None:
        for share, call in calls:
            try:
                for index, value in zip(share, ray.get(call), strict=True):
                    lines[index]["gold_reward"] = value
            except ray.exceptions.RayError as error:
                log.error(f"gold is gone, so {len(share)} samples have no gold_reward: {first_line(error)}")

    def init_checkpoint_states(self) -> dict[str, Any]:
        states = super().init_checkpoint_states()  # type: ignore[misc]
        saved = states.get(_STATE, {})
        if saved.keys() == self.penalty.uncertainty.state.keys():
            self.penalty.uncertainty.state = saved
        self.sample_log.rewind(states["global_step"])
        return states

    def save_logs_and_checkpoints(
        self, global_step: int, logs_dict: dict[str, Any], client_states: dict[str, Any]
    ) -> None:
        client_states[_STATE] = self.penalty.uncertainty.state  # A best checkpoint is saved from the same dictionary.
        super().save_logs_and_checkpoints(global_step, logs_dict, client_states)  # type: ignore[misc]


class TokenizerByName:
    """OpenRLHF pickles its tokenizer with every prompt. This is sent instead, and each receiver loads one once."""

    def __init__(self, args: Any) -> None:
        self.arguments = args.actor.model_name_or_path, not args.data.disable_fast_tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_tokenizer, self.arguments


@cache
def _load_tokenizer(name: str, fast: bool) -> Any:
    return get_tokenizer(name, None, "left", use_fast=fast)


# Ray will not subclass an actor, only the class inside it.
class PenalizedTrainer(PenaltyMixin, ppo_trainer.PPOTrainer.__ray_actor_class__):  # type: ignore[name-defined]
    def __init__(self, policy: str, strategy: Any, *args: Any, **kwargs: Any) -> None:
        torch.manual_seed(strategy.seed)  # OpenRLHF shuffles the prompts here, and seeds only its other actors.
        super().__init__(policy, strategy, *args, **kwargs)
        self.samples_generator.tokenizer = TokenizerByName(self.args)


class PenalizedTrainingActor(PenaltyMixin, ppo_trainer_async.TrainingActor.__ray_actor_class__):  # type: ignore[name-defined]
    def broadcast_to_vllm(self) -> None:
        super().broadcast_to_vllm()  # Ray would send a copy of the inherited method, whose own `super` then fails.


class PenalizedAsyncTrainer(ppo_trainer_async.PPOTrainerAsync.__ray_actor_class__):  # type: ignore[name-defined]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ppo_trainer_async.TrainingActor = ray.remote(PenalizedTrainingActor)
        super().__init__(*args, **kwargs)


def install() -> None:
    """OpenRLHF's `train` looks its trainer up when it is called."""
    ppo_trainer.PPOTrainer = ray.remote(PenalizedTrainer)
    ppo_trainer_async.PPOTrainerAsync = ray.remote(PenalizedAsyncTrainer)
