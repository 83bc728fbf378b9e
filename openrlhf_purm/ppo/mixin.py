"""What we add to each step of OpenRLHF's trainers."""

import logging
import math
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import ray
import torch

from openrlhf_purm.disk import PAUSE_FILE
from openrlhf_purm.errors import Paused
from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.ppo.checkpoints import Best
from openrlhf_purm.ppo.door import Door, Scored
from openrlhf_purm.ppo.ledger import Ledger
from openrlhf_purm.reward.alarm import WINDOW
from openrlhf_purm.reward.run_log import means

log = logging.getLogger(__name__)

_STATE = "purm_penalty"
_POLICY_FIGURES = ("response_kl", "response_entropy", "response_length")


class Alarmed(Exception):
    """Ends a run early, as if its prompts had run out."""


class Evaluation(dict[str, float]):
    """OpenRLHF's figures for an evaluation, which carry its samples to the trainer."""

    scored: list[Scored]


class PenaltyMixin:
    """Sees exactly the samples that are trained on, so evaluation never moves a penalty that follows the run."""

    args: Any
    actor_model_group: Any
    wandb_logger: Any
    tensorboard_logger: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        log_to_stderr()
        self.ledger = Ledger(Door.find())
        self.config = self.ledger.config
        self.best = Best(self.config.ckpt.output_dir)
        self.paused = False
        self.step = 0
        """Updates so far. In an asynchronous run, that is more than the evaluated policy had."""

    def init_checkpoint_states(self) -> dict[str, Any]:
        states = super().init_checkpoint_states()  # type: ignore[misc]
        self.ledger.penalty.uncertainty.restore(states.get(_STATE, {}))
        self.step = states["global_step"]
        self.ledger.rewind(self.step)
        return states

    def train_step(self, rollout_samples: list[Any], global_step: int) -> tuple[dict[str, Any], int]:
        self._stop_if_asked(global_step)
        scored: list[Scored] = [experience.labels[0] for experience in rollout_samples]
        # Gold works while the policy is updated.
        gold = self.ledger.ask_gold(scored, self.args.rollout.n_samples_per_prompt, self.config.gold.fraction)
        lines = self.ledger.price(global_step + 1, scored, observe=True)
        for experience, item, line in zip(rollout_samples, scored, lines, strict=True):
            experience.labels = [item.label]
            experience.rewards = torch.tensor([line["reward"]])
            experience.info["reward"] = experience.rewards.clone()

        status, self.step = super().train_step(rollout_samples, global_step)  # type: ignore[misc]

        policy = {name: status[name] for name in _POLICY_FIGURES if math.isfinite(status.get(name, math.nan))}
        status |= self.ledger.record_step(scored, lines, gold, policy)
        own = [item.extra_logs for item in scored]
        for name, value in means(own, sorted(set().union(*own))).items():
            status[f"rule_{name}" if name in status else name] = value
        return status, self.step

    def _compute_rollout_stats(self, experiences: list[Any]) -> dict[str, float]:
        """OpenRLHF logs KL for each token. These are for a whole response, in nats."""
        figures: dict[str, list[float]] = {name: [] for name in _POLICY_FIGURES}
        for batch in experiences:
            lengths, log_probs = batch.action_mask.sum(-1), batch.action_log_probs.sum(-1)
            figures["response_length"] += lengths.tolist()
            figures["response_entropy"] += (-log_probs).tolist()
            if batch.base_action_log_probs is not None:
                figures["response_kl"] += (log_probs - batch.base_action_log_probs.sum(-1)).tolist()
            elif self.args.algo.kl.init_coef > 0:
                figures["response_kl"] += (batch.info["logprobs_diff"] * lengths).tolist()
        stock = super()._compute_rollout_stats(experiences)  # type: ignore[misc]
        return stock | {name: fmean(values) for name, values in figures.items() if values}

    def save_logs_and_checkpoints(self, step: int, logs: dict[str, Any], client_states: dict[str, Any]) -> None:
        client_states[_STATE] = self.ledger.penalty.uncertainty.state
        self.paused = (self.config.ckpt.output_dir / PAUSE_FILE).exists()
        with patch.object(self.args.ckpt, "save_steps", 1) if self.paused else nullcontext():
            super().save_logs_and_checkpoints(step, logs, client_states)  # type: ignore[misc]
        evaluates = self.args.eval.dataset and math.isfinite(self.args.eval.steps)
        if step % self.args.ckpt.save_steps == 0 and "gold_reward" in logs and not evaluates:
            self._offer(step, {"gold_reward": fmean(self.ledger.history["gold_reward"][-WINDOW:])}, "gold_reward")

    def save_best_checkpoint(self, evaluation: Evaluation, step: int, client_states: object = None) -> None:
        """OpenRLHF calls this after each evaluation. Its own would keep the best by the proxy: the most hacked."""
        if not evaluation.scored or step <= self.ledger.evaluated:  # An asynchronous run repeats one on resuming.
            return
        figures = self.ledger.record_evaluation(step, evaluation.scored, self.args.eval.n_samples_per_prompt)
        for logger in filter(None, (self.wandb_logger, self.tensorboard_logger)):
            logger.log_eval(step, figures)
        self._offer(self.step, evaluation | figures, "eval_gold_reward" if self.ledger.gold_workers else "eval_reward")

    def _offer(self, step: int, figures: dict[str, float], default: str) -> None:
        def save(folder: Path) -> None:
            ray.get(self.actor_model_group.async_run_method(method_name="save_policy", folder=folder))

        if (metric := self.args.ckpt.best_metric_key or default) in figures:
            self.best.offer(step, metric, figures[metric], save)
        elif metric != "none":
            log.warning(f"step {step} has no {metric} to choose the best policy by. It has: {', '.join(figures)}")

    def _stop_if_asked(self, step: int) -> None:
        alarmed = self.config.alarm.stop and self.ledger.alarm
        if self.paused or alarmed:
            for logger in filter(None, (self.wandb_logger, self.tensorboard_logger)):
                logger.close()
            raise Alarmed(f"stopped after step {step}, because {self.ledger.alarm}") if alarmed else Paused(step)
