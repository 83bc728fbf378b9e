"""OpenRLHF's plain and asynchronous trainers, with the mixin. Ray will not subclass an actor, only the class in it."""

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
    """OpenRLHF pickles its tokenizer with every prompt. This is sent instead, and each receiver loads one once."""

    def __init__(self, args: Any) -> None:
        self.arguments = args.actor.model_name_or_path, not args.data.disable_fast_tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_tokenizer, self.arguments


@cache
def _load_tokenizer(name: str, fast: bool) -> Any:
    return get_tokenizer(name, None, "left", use_fast=fast)


class GeneratorMixin:
    """For the actor that reads the prompts and asks the engines for samples."""

    samples_generator: Any
    batches: int
    """How many steps' samples it has generated, those before a resume included."""

    def __init__(self, pretrain: str, strategy: Any, *args: Any, **kwargs: Any) -> None:
        log_to_stderr()
        torch.manual_seed(strategy.seed)  # OpenRLHF shuffles the prompts here, and seeds only its other actors.
        with loading_instead(ray.get(strategy.args.data.contents)):
            super().__init__(pretrain, strategy, *args, **kwargs)  # type: ignore[call-arg]
        self.samples_generator.tokenizer = TokenizerByName(strategy.args)
        generate, plan = self.samples_generator.generate_samples, RunContext.find().plan
        self.batches = plan.resumes_from or 0

        def evenly(**settings: Any) -> tuple[Any, ...]:
            """An episode's last batch may be short."""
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
    """The error that an actor raised, however many others passed it on."""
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
        """OpenRLHF does not evaluate the starting policy."""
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
            """OpenRLHF reads the step from the slot, where it lags behind."""
            take(**settings)
            return self.batches

        with patch.object(self.rollout_slots, "get", take_slot):
            super().fit(*args, **kwargs)

    def _should_eval(self, step: int) -> bool:
        """An evaluation waits until the trainer has used every batch, so that both have the same weights."""
        due = self.eval_dataloader and math.isfinite(self.args.eval.steps) and step % self.args.eval.steps == 0
        if due := bool(due) and step != self._last_eval_step:
            wait_for_step(step)
        return due

    def _run_eval(self) -> Evaluation:
        return self._keeping_samples(super()._run_eval)


class AsyncLearner(RewardedSteps, ppo_trainer_async.TrainingActor.__ray_actor_class__):  # type: ignore[name-defined]
    def broadcast_to_vllm(self) -> None:
        super().broadcast_to_vllm()  # Ray would send a copy of the inherited method, whose own `super` then fails.


class AsyncTrainer(ppo_trainer_async.PPOTrainerAsync.__ray_actor_class__):  # type: ignore[name-defined]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ppo_trainer_async.GenerateSamplesActor = ray.remote(AsyncGenerator)
        ppo_trainer_async.TrainingActor = ray.remote(AsyncLearner)
        super().__init__(*args, **kwargs)

    def fit(self) -> None:
        with _until_alarmed():
            super().fit()


def install() -> None:
    """OpenRLHF's `train` looks its trainer up when it is called."""
    ppo_trainer.PPOTrainer = ray.remote(Trainer)
    ppo_trainer_async.PPOTrainerAsync = ray.remote(AsyncTrainer)
