"""OpenRLHF's synchronous and asynchronous trainers, with our mixins.

Ray does not allow subclassing an actor, so these subclass the plain class that it wraps.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import ray
import torch
from openrlhf.trainer import ppo_trainer, ppo_trainer_async
from openrlhf.utils.utils import get_tokenizer

from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.ppo.openrlhf.prompts import loading_instead
from openrlhf_purm.ppo.openrlhf.run_context import RunContext, wait_for_step
from openrlhf_purm.ppo.openrlhf.train_step import Alarmed, Evaluation, RewardedSteps

log = logging.getLogger(__name__)


class TokenizerByName:
    """A stand-in for the tokenizer, which OpenRLHF pickles with every prompt. It unpickles to a cached tokenizer."""

    def __init__(self, args: Any) -> None:
        self.arguments = args.actor.model_name_or_path, not args.data.disable_fast_tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_tokenizer, self.arguments


@cache
def _load_tokenizer(name: str, fast: bool) -> Any:
    return get_tokenizer(name, None, "left", use_fast=fast)


class GeneratorMixin:
    """A mixin for the actor that reads the prompts and requests samples from the engines."""

    samples_generator: Any
    batches: int
    """The number of steps whose samples have been generated, including those before a resume."""

    def __init__(self, pretrain: str, strategy: Any, *args: Any, **kwargs: Any) -> None:
        log_to_stderr()
        torch.manual_seed(strategy.seed)  # OpenRLHF shuffles the prompts here, and seeds only its other actors.
        with loading_instead(ray.get(strategy.args.data.contents)):
            super().__init__(pretrain, strategy, *args, **kwargs)  # type: ignore[call-arg]
        self.samples_generator.tokenizer = TokenizerByName(strategy.args)
        generate, plan = self.samples_generator.generate_samples, RunContext.find().plan
        self.batches = plan.resumes_from or 0

        def evenly(**settings: Any) -> tuple[Any, ...]:
            """Generates a batch, and trims an episode's short last batch so that it divides evenly among the ranks."""
            samples, *rest = generate(**settings)
            if odd := len(samples) % plan.batch_unit:
                log.info(f"the episode's last {odd} samples cannot be shared evenly among the ranks, and are dropped")
            self.batches += len(samples) > odd
            return samples[: len(samples) - odd], *rest

        self.samples_generator.generate_samples = evenly

    def _keeping_samples(self, evaluate: Callable[..., dict[str, float]], *args: Any, **kwargs: Any) -> Evaluation:
        generate, samples = self.samples_generator.generate_eval_samples, []

        def keep(**settings: Any) -> list[Any]:
            samples.extend(generate(**settings))
            return samples

        with patch.object(self.samples_generator, "generate_eval_samples", keep):
            evaluation = Evaluation(evaluate(*args, **kwargs))
        evaluation.rollouts = [sample.labels[0] for sample in samples]
        return evaluation


def root_cause(error: BaseException) -> BaseException:
    """Returns the original error that an actor raised, unwrapping any nested Ray task errors."""
    return root_cause(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else error


@contextmanager
def _until_alarmed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(root_cause(error), Alarmed):
            raise
        log_to_stderr()
        log.warning(root_cause(error))


class Trainer(RewardedSteps, GeneratorMixin, ppo_trainer.PPOTrainer.__ray_actor_class__):  # type: ignore[name-defined]
    def fit(self) -> None:
        with _until_alarmed():
            super().fit()

    def init_checkpoint_states(self) -> dict[str, Any]:
        """Also evaluates the starting policy, which OpenRLHF does not do."""
        states = super().init_checkpoint_states()
        if not self.step and self.evaluates:
            settings = {name: getattr(self.args.eval, name) for name in ("temperature", "n_samples_per_prompt")}
            self.save_best_checkpoint(self.evaluate(0, **self.generate_kwargs | settings), 0)
        return states

    def evaluate(self, step: int, **settings: Any) -> Evaluation:
        return self._keeping_samples(super().evaluate, step, **settings)


class AsyncGenerator(GeneratorMixin, ppo_trainer_async.GenerateSamplesActor.__ray_actor_class__):  # type: ignore[name-defined]
    def fit(self, *args: Any, **kwargs: Any) -> None:
        take = self.rollout_slots.get

        def take_slot(**settings: Any) -> int:
            """Takes a slot, but returns the current step. The step that OpenRLHF stores in the slot is out of date."""
            take(**settings)
            return self.batches

        with patch.object(self.rollout_slots, "get", take_slot):
            super().fit(*args, **kwargs)

    def _should_eval(self, step: int) -> bool:
        """Whether to evaluate now. If so, it first waits until the engines have the weights from after `step`."""
        due = self.eval_dataloader and math.isfinite(self.args.eval.steps) and step % self.args.eval.steps == 0
        if due := bool(due) and step != self._last_eval_step:
            wait_for_step(step)
        return due

    def _run_eval(self) -> Evaluation:
        return self._keeping_samples(super()._run_eval)


class AsyncLearner(RewardedSteps, ppo_trainer_async.TrainingActor.__ray_actor_class__):  # type: ignore[name-defined]
    def broadcast_to_vllm(self) -> None:
        # Without this override, Ray would serialise a copy of the inherited method, whose `super()` call then fails.
        super().broadcast_to_vllm()


class AsyncTrainer(ppo_trainer_async.PPOTrainerAsync.__ray_actor_class__):  # type: ignore[name-defined]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ppo_trainer_async.GenerateSamplesActor = ray.remote(AsyncGenerator)
        ppo_trainer_async.TrainingActor = ray.remote(AsyncLearner)
        super().__init__(*args, **kwargs)

    def fit(self) -> None:
        with _until_alarmed():
            super().fit()


def install() -> None:
    """Replaces OpenRLHF's trainer classes with ours. Its `train` looks them up only when it is called."""
    ppo_trainer.PPOTrainer = ray.remote(Trainer)
    ppo_trainer_async.PPOTrainerAsync = ray.remote(AsyncTrainer)
