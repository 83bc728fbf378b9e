"""Turns reward models' scores into rewards. It holds all of a run's reward state, and needs no model, Ray or server.

Rewards depend only on earlier steps: a step's own samples update the state when that step ends. The rewards are
therefore the same whether the samples arrive together, as in `purm ppo`, or one by one, as over HTTP.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import require
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model.checkpoint import read_calibration
from openrlhf_purm.model.score import Score, as_prediction
from openrlhf_purm.reward.config import PenaltyConfig, ProxyConfig
from openrlhf_purm.reward.penalty import Parts, Penalty, resolve
from openrlhf_purm.reward.repair import Repair
from openrlhf_purm.uncertainty import Calibration

State = dict[str, Tensor]


class Scored(NamedTuple):
    """A sample with its scores, none of which depends on the run's state."""

    sample: Sample
    scores: Sequence[Score]
    """One from each reward model."""
    rule_reward: float | None = None


class Label(NamedTuple):
    first: Scored
    second: Scored
    target: float
    """The probability that the first is the better."""


@dataclass(frozen=True)
class Reward:
    reward: float
    """The value that the policy trains on: proxy_reward − penalty, in a weighted sum with any rule_reward."""
    proxy_reward: float
    uncertainty: float | None
    penalty: float
    """λ · uncertainty, plus the amount that any shaping subtracts."""
    prompt_cut: int
    response_cut: int
    gold_reward: float | None = None
    rule_reward: float | None = None
    repair: float | None = None
    """The part of the first reward model's proxy_reward that was learned from the judge's labels."""
    models: Mapping[str, Parts] = field(default_factory=dict)
    """With several reward models, each model's own values. proxy_reward, uncertainty and penalty are then their
    weighted sums."""

    def figures(self) -> dict[str, float]:
        """Returns the values that are not None, keyed by their names in the logs."""
        own = {f"{name}/{key}": value for name, parts in self.models.items() for key, value in parts._asdict().items()}
        return {name: value for name, value in (vars(self) | own).items() if value is not None and name != "models"}


class RewardPipeline:
    def __init__(
        self,
        calibrations: Mapping[str, Calibration | None],
        penalty: PenaltyConfig,
        model_weight: Sequence[float] = (1.0,),
        rule_weight: float = 1.0,
        learns: bool = False,
    ) -> None:
        """`calibrations` maps each model's name to its calibration. With `learns`, labels repair the first model."""
        require(
            len(model_weight) in (1, len(calibrations)),
            f"--reward.model_weight needs one weight, or one for each of the {len(calibrations)} reward models",
        )
        self.config, self.rule_weight = resolve(penalty), rule_weight
        self.weights = list(model_weight) * (len(calibrations) // len(model_weight))
        self.penalties = {name: Penalty(calibration, self.config) for name, calibration in calibrations.items()}
        self.repair = Repair(next(iter(calibrations.values()))) if learns else None
        self.steps = 0
        """The number of completed steps."""
        self.in_step = 0
        """The number of training samples received so far in the current step."""
        self.step_name = -1
        """The caller's own number for the current step, or −1 if the caller does not number its steps."""
        self._unobserved: list[tuple[Tensor, list[Prediction]]] = []

    @classmethod
    def for_saved(cls, reward: ProxyConfig, penalty: PenaltyConfig, learns: bool = False) -> Self:
        """Reads only the models' calibrations, for a process that does not score."""
        calibrations = {name: read_calibration(path) for name, path in reward.models.items()}
        return cls(calibrations, penalty, reward.model_weight, reward.rule_weight, learns)

    def __str__(self) -> str:
        return str(self.config)

    @property
    def follows_run(self) -> bool:
        return any(penalty.stateful for penalty in self.penalties.values())

    def refuse_if_it_needs_a_run(self) -> None:
        for penalty in self.penalties.values():
            penalty.refuse_if_it_needs_a_run()

    def __call__(self, scored: Sequence[Scored], training: bool = False) -> list[Reward]:
        """Returns each sample's reward. With `training`, the samples join the current step. Otherwise no state
        changes."""
        if not scored:
            return []
        prompts, predictions = _as_tensors(scored)
        repairs: list[float | None] = [None] * len(scored)
        if self.repair:
            added = self.repair(predictions[0], [item.sample for item in scored])
            predictions[0] = replace(predictions[0], mean=predictions[0].mean + added)
            repairs = (added / (1 if self.config.raw_units else self.repair.calibration.reward_std)).tolist()
        for penalty in self.penalties.values():
            if training and penalty.shaping:
                penalty.shaping.in_run = True
        columns = [penalty(one, prompts) for penalty, one in zip(self.penalties.values(), predictions, strict=True)]
        if training:
            self.in_step += len(scored)
            self._unobserved += [(prompts, predictions)] * self.follows_run
        return list(map(self._reward, scored, zip(*columns, strict=True), repairs))

    def end_step(self) -> None:
        if self._unobserved:
            self._observe(*self._joined())
        self.steps, self.in_step, self._unobserved = self.steps + 1, 0, []

    def step(self, scored: Sequence[Scored]) -> list[Reward]:
        """Rewards all of one training step's samples, and ends the step."""
        rewards = self(scored, training=True)
        if self.repair:
            self.repair.observe(*_for_repair(scored))
        self.end_step()
        return rewards

    def choose(self, scored: Sequence[Scored], count: int, asked: Collection[int] = ()) -> list[tuple[Scored, Scored]]:
        """Returns the most informative pairs to label among these samples. `asked` holds the keys of pairs to skip."""
        assert self.repair
        return [(scored[one], scored[other]) for one, other in self.repair.choose(*_for_repair(scored), count, asked)]

    def learn(self, labels: Sequence[Label]) -> None:
        """Updates the repair with new labels. It applies to every sample that is rewarded from now on."""
        assert self.repair
        if labels:
            sides = [side for label in labels for side in (label.first, label.second)]
            self.repair.learn(*_for_repair(sides), [label.target for label in labels])

    def start_from(self, reference: Sequence[Scored]) -> None:
        """Initialises stateful penalties with the starting policy's samples, before a run's first step."""
        self._observe(*_as_tensors(reference))

    def unpenalised(self, item: Scored) -> float:
        """Returns the reward without any penalty or repair. It needs no state, so any process can compute it."""
        rewards = [score.proxy_reward(self.config.raw_units) for score in item.scores]
        return self._weighted(rewards) + self.rule_weight * (item.rule_reward or 0)

    def _weighted(self, values: Sequence[float]) -> float:
        return sum(weight * value for weight, value in zip(self.weights, values, strict=True))

    def _reward(self, item: Scored, parts: Sequence[Parts], repair: float | None) -> Reward:
        total = self._weighted([one.proxy_reward - one.penalty for one in parts])
        shown = parts[0]
        if len(parts) > 1:
            shown = Parts(*(None if None in column else self._weighted(column) for column in zip(*parts, strict=True)))  # type: ignore[arg-type]
        return Reward(
            total + self.rule_weight * (item.rule_reward or 0),
            *shown,
            prompt_cut=max(score.prompt_cut for score in item.scores),
            response_cut=max(score.response_cut for score in item.scores),
            rule_reward=item.rule_reward,
            repair=repair,
            models=dict(zip(self.penalties, parts, strict=True)) if len(parts) > 1 else {},
        )

    def _observe(self, prompts: Tensor, predictions: list[Prediction]) -> None:
        for penalty, prediction in zip(self.penalties.values(), predictions, strict=True):
            penalty.observe(prediction, prompts)

    def _joined(self) -> tuple[Tensor, list[Prediction]]:
        prompts, predictions = zip(*self._unobserved, strict=True)
        return torch.cat(prompts), [Prediction.join(parts) for parts in zip(*predictions, strict=True)]

    @property
    def fingerprint(self) -> str:
        """A hash of the reward models and the penalty settings. A saved state is valid only for the same hash."""
        models = [one.calibration and one.calibration.fingerprint for one in self.penalties.values()]
        settings = [getattr(self.config, name) for name in ("uncertainty", "shaping", "options", "raw_units")]
        return hashlib.sha256(json.dumps([models, settings], sort_keys=True).encode()).hexdigest()[:32]

    def state_dict(self) -> State:
        """Returns the state, including any unfinished step, as a flat dictionary that safetensors can save."""
        state = {
            "fingerprint": torch.tensor(list(bytes.fromhex(self.fingerprint)), dtype=torch.uint8),
            "progress": torch.tensor([self.steps, self.in_step, self.step_name]),
        }
        for number, penalty in enumerate(self.penalties.values()):
            for kind, part in penalty.stateful.items():
                state |= {f"{number}.{kind}.{key}": value for key, value in part.state.items()}
        if self.repair:
            state |= {f"repair.{key}": value for key, value in self.repair.state.items()}
        if self._unobserved:
            state["prompts"], predictions = self._joined()
            for number, prediction in enumerate(predictions):
                state |= {f"{number}.step.{key}": value for key, value in vars(prediction).items() if value is not None}
        return {key: value.detach().clone().contiguous() for key, value in state.items()}

    def load_state_dict(self, state: State) -> None:
        state = state if "fingerprint" in state else self._from_format_1(state)
        require(
            bytes(state["fingerprint"].tolist()).hex() == self.fingerprint,
            f"the saved state belongs to another reward model, or to another penalty. The current penalty is: {self}",
        )

        def under(prefix: str) -> State:
            return {key.removeprefix(prefix): value.clone() for key, value in state.items() if key.startswith(prefix)}

        self.steps, self.in_step, self.step_name = state["progress"].tolist()
        for number, penalty in enumerate(self.penalties.values()):
            for kind, part in penalty.stateful.items():
                part.restore(under(f"{number}.{kind}."))
        if self.repair and under("repair."):
            self.repair.restore(under("repair."))
        self._unobserved = []
        if "prompts" in state:
            predictions = [Prediction(**under(f"{number}.step.")) for number in range(len(self.penalties))]
            self._unobserved = [(state["prompts"].clone(), predictions)]

    def _from_format_1(self, state: State) -> State:
        """Converts a state in run format 1, which held only one penalty's state, with excess's r₀ in raw units."""
        fresh, (penalty, *_) = self.state_dict(), self.penalties.values()
        if "start" in state and penalty.calibration and not self.config.raw_units:
            state = state | {"start": penalty.calibration.standardize(state["start"])}
        named = {f"0.{kind}.{key}": value for kind in penalty.stateful for key, value in state.items()}
        fits = len(named) == len(state) and named.keys() == {key for key in fresh if key.startswith("0.")}
        require(fits, f"the saved state belongs to another penalty. The current penalty is: {self}")
        return fresh | named


def _for_repair(scored: Sequence[Scored]) -> tuple[Prediction, list[Sample]]:
    return as_prediction([item.scores[0] for item in scored]), [item.sample for item in scored]


def _as_tensors(scored: Sequence[Scored]) -> tuple[Tensor, list[Prediction]]:
    """Returns each sample's prompt id, and each model's raw predictions."""
    prompts = torch.tensor([item.sample.group for item in scored])
    return prompts, [as_prediction(scores) for scores in zip(*(item.scores for item in scored), strict=True)]
