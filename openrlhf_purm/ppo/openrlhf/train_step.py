"""What we add to each step of OpenRLHF's trainers."""

import asyncio
import logging
import math
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import ray
import torch

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.disk import PAUSE_FILE
from openrlhf_purm.errors import Paused, UserError, first_line, require
from openrlhf_purm.folders import REPAIRED_FOLDER
from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.ppo.checkpoints import Best
from openrlhf_purm.ppo.openrlhf.run_context import Rollout, RunContext, announce_step
from openrlhf_purm.ppo.workers.clients import GoldCalls, JudgeClient, RewardClient
from openrlhf_purm.reward.alarm import WINDOW
from openrlhf_purm.reward.labelling import Labelling
from openrlhf_purm.reward.monitor import Monitor
from openrlhf_purm.reward.pipeline import Reward, RewardPipeline, Scored
from openrlhf_purm.reward.run_log import LOGGED, RunLog, means

log = logging.getLogger(__name__)

LAST_LABELS_SECONDS = 60
"""How many seconds a finished run waits for the judge's pending labels."""
_STATE = "purm_penalty"
_POLICY_FIGURES = ("response_kl", "response_entropy", "response_length")


class Alarmed(Exception):
    """Ends a run early after the hacking alarm. The final policy is still saved, as at a normal end."""


class Evaluation(dict[str, float]):
    """OpenRLHF's metrics for an evaluation, with its samples attached so that they reach the trainer."""

    rollouts: list[Rollout]


class RewardedSteps:
    """A trainer mixin that applies the penalty, logs each step and keeps the best policy.

    Only the samples that are trained on update a stateful penalty. Evaluation samples never do.
    """

    args: Any
    actor_model_group: Any
    wandb_logger: Any
    tensorboard_logger: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        log_to_stderr()
        self.context = RunContext.find()
        self.config = config = self.context.plan.config
        self.pipeline = RewardPipeline.for_saved(config.reward, config.penalty, learns=bool(config.judge.count))
        run_log, (first, *_) = RunLog(config.ckpt.output_dir), self.pipeline.penalties.values()
        require(run_log.run.exists(), "--ckpt.output_dir must be on a disk that every node shares")
        self.monitor = Monitor(run_log, first.calibration, bool(self.context.gold_workers), self.pipeline.repair)
        self.labelling = None
        if judges := self.context.judge_workers:
            self.labelling = Labelling(self.pipeline, config.judge, run_log.labels, JudgeClient(judges))
        self.best = Best(config.ckpt.output_dir)
        self.paused = False
        self.step = 0
        """The number of completed training steps."""

    @property
    def evaluates(self) -> bool:
        return bool(self.args.eval.dataset) and math.isfinite(self.args.eval.steps)

    def fit(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().fit(*args, **kwargs)  # type: ignore[misc]
        except Alarmed:
            self._save_repaired()
            raise
        self._save_repaired()

    def _save_repaired(self) -> None:
        if not (self.labelling and self.pipeline.repair):
            return
        self.labelling.collect(patience=LAST_LABELS_SECONDS)
        if not self.labelling.figures["judge_labels"]:
            log.warning("the judge gave no label in the whole run, so the reward was not repaired")
            return
        folder = self.config.ckpt.output_dir / REPAIRED_FOLDER
        try:
            ray.get(
                self.context.reward_workers[0].save_repaired.remote(self.pipeline.repair.state, folder), timeout=3600
            )
            log.info(f"saved the repaired reward model in {folder}")
        # Do not raise: the final policy, which matters more, is not saved yet.
        except ray.exceptions.RayError as error:
            log.error(f"cannot save {folder}: {first_line(error)}. Make it with `purm repair` from the run's labels")

    def init_checkpoint_states(self) -> dict[str, Any]:
        states = super().init_checkpoint_states()  # type: ignore[misc]
        self.step = states["global_step"]
        self.monitor.rewind(self.step)
        try:
            self.pipeline.load_state_dict(states[_STATE])
        except (KeyError, UserError):  # Checkpoints that were copied into a new run may come from any reward.
            if self.step and self.pipeline.follows_run:
                log.warning("the checkpoint holds no state for this reward and penalty, so the penalty starts afresh")
            if reference := ray.get(self.args.data.contents).reference:
                self.pipeline.start_from(self._score(reference))
        if self.labelling:
            self.labelling.resume(self._score)
        announce_step(self.step)
        return states

    def _score(self, samples: list[Sample]) -> list[Scored]:
        client = RewardClient(self.context.reward_workers, self.config.reward.restart_seconds)
        return list(map(Scored, samples, asyncio.run(client(samples))))

    def train_step(self, rollout_samples: list[Any], global_step: int) -> tuple[dict[str, Any], int]:
        self._stop_if_asked(global_step)
        rollouts: list[Rollout] = [experience.labels[0] for experience in rollout_samples]
        scored, own_logs = [one.scored for one in rollouts], [one.extra_logs for one in rollouts]
        # Start gold's scoring now, so that it overlaps with the policy update.
        with_gold = self._ask_gold(scored, self.context.plan.samples_per_prompt, self.config.gold.fraction)
        if self.labelling:
            self.labelling.collect()
            self.labelling.ask_about(global_step + 1, scored)
        rewards = self.pipeline.step(scored)
        for experience, rollout, reward in zip(rollout_samples, rollouts, rewards, strict=True):
            experience.labels = [rollout.label]
            experience.rewards = torch.tensor([reward.reward])
            experience.info["reward"] = experience.rewards.clone()

        status, self.step = super().train_step(rollout_samples, global_step)  # type: ignore[misc]

        others = {name: status[name] for name in _POLICY_FIGURES if math.isfinite(status.get(name, math.nan))}
        others["reward_wait_seconds"] = max(rollout.wait for rollout in rollouts)
        others |= self.labelling.figures if self.labelling else {}
        status |= self.monitor.record_step(global_step + 1, scored, with_gold(rewards), own_logs, others)
        for name, value in means(own_logs, sorted(set().union(*own_logs))).items():
            status[f"rule_{name}" if name in status else name] = value
        return status, self.step

    def _ask_gold(
        self, scored: list[Scored], per_prompt: int, fraction: float
    ) -> Callable[[list[Reward]], list[Reward]]:
        """Starts gold's scoring. Returns a function that waits for the scores and adds them to the rewards' records."""
        calls = GoldCalls(self.context.gold_workers, [item.sample for item in scored], per_prompt, fraction)

        def with_gold(rewards: list[Reward]) -> list[Reward]:
            gold = calls.collect()
            return [replace(one, gold_reward=gold.get(item.sample)) for one, item in zip(rewards, scored, strict=True)]

        return with_gold

    def _compute_rollout_stats(self, experiences: list[Any]) -> dict[str, float]:
        """Adds each response's total KL and entropy, in nats, and its length. OpenRLHF logs only KL per token."""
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
        client_states[_STATE] = self.pipeline.state_dict()
        self.paused = (self.config.ckpt.output_dir / PAUSE_FILE).exists()
        with patch.object(self.args.ckpt, "save_steps", 1) if self.paused else nullcontext():
            super().save_logs_and_checkpoints(step, logs, client_states)  # type: ignore[misc]
        if self.paused or step % self.args.ckpt.save_steps == 0:
            whole = self.context.plan.checkpoints.policy(step)
            self._save_policy(draft := whole.with_name(".policy"))
            shutil.rmtree(whole, ignore_errors=True)
            draft.rename(whole)
            if not self.evaluates:
                recent = {name: fmean(self.monitor.history[name][-WINDOW:]) for name in LOGGED if name in logs}
                self._offer(step, recent, "")
        announce_step(step)

    def save_best_checkpoint(self, evaluation: Evaluation, step: int, client_states: object = None) -> None:
        """Records an evaluation, and keeps its policy if it is the best so far.

        OpenRLHF's own version ranks policies by the proxy reward, which would favour the most hacked one.
        """
        # An asynchronous run repeats its last evaluation when it resumes.
        if not evaluation.rollouts or step <= self.monitor.evaluated:
            return
        scored, own_logs = [one.scored for one in evaluation.rollouts], [one.extra_logs for one in evaluation.rollouts]
        rewards = self._ask_gold(scored, self.args.eval.n_samples_per_prompt, fraction=1)(self.pipeline(scored))
        figures = self.monitor.record_evaluation(step, scored, rewards, own_logs)
        for logger in filter(None, (self.wandb_logger, self.tensorboard_logger)):
            logger.log_eval(step, figures)
        self._offer(step, evaluation | figures, "eval_")

    def _offer(self, step: int, figures: dict[str, float], prefix: str) -> None:
        """Keeps this step's policy if it is the best so far.

        The metric is --ckpt.best_metric_key if set, else gold, else the reward as repaired by the judge. With none of
        those it is the training reward, but only until the alarm first fires.
        """
        metric = self.args.ckpt.best_metric_key
        if metric == "none" or not (metric or self.monitor.has_gold or self.monitor.trusts_reward):
            return
        if not (metric or self.monitor.has_gold) and self.pipeline.repair:
            self.best.offer(step, "repaired_reward", self.monitor.repaired_reward, self._save_policy)
        elif (metric := metric or prefix + ("gold_reward" if self.monitor.has_gold else "reward")) in figures:
            self.best.offer(step, metric, {step: figures[metric]}.get, self._save_policy)
        else:
            log.warning(f"step {step} has no {metric} to choose the best policy by. It has: {', '.join(figures)}")

    def _save_policy(self, folder: Path) -> None:
        ray.get(self.actor_model_group.async_run_method(method_name="save_policy", folder=folder))

    def _stop_if_asked(self, step: int) -> None:
        alarmed = self.config.alarm.stop and self.monitor.alarm
        if self.paused or alarmed:
            for logger in filter(None, (self.wandb_logger, self.tensorboard_logger)):
                logger.close()
            raise Alarmed(f"stopped after step {step}, because {self.monitor.alarm}") if alarmed else Paused(step)
