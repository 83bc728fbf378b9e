"""One run: REINFORCE on the product's own reward pipeline, with no Ray."""

import json
import random
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

import openrlhf_purm as purm
from benchmarks.screening.plan import Arm
from benchmarks.screening.policy import Policy
from benchmarks.screening.tasks import TASKS
from openrlhf_purm.chunks import chunks
from openrlhf_purm.reward.alarm import text_health
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.pipeline import Label, RewardPipeline, Scored

PROXY, PAIRS = "sentence-transformers/all-MiniLM-L6-v2", 1024
STEPS, PROMPTS, SAMPLES = 120, 8, 4
EVALUATED = {20: 32, 40: 32, 60: 32, 80: 32, 100: 48, 110: 48, 120: 48}
"""How many responses to held-out prompts gold scores, by step. The last three make the final figure."""


class Lab:
    def __init__(self, task: str, work: Path) -> None:
        self.task, self.work = TASKS[task], work / task
        self.work.mkdir(parents=True, exist_ok=True)
        self.vocabulary = load_file(self._once("vocabulary", self._write_vocabulary))["tokens"]
        self.pairs = json.loads(self._once("pairs.json", self._write_pairs).read_bytes())
        self.start = json.loads(self._once("start.json", self._write_start).read_bytes())

    def run(self, arm: Arm, seed: int) -> dict[str, list[Any]]:
        model = purm.RewardModel.from_pretrained(self._proxy(arm))
        pipeline = RewardPipeline(
            {"proxy": model.calibration}, PenaltyConfig.of(**arm.penalty), learns=bool(arm.judged)
        )
        policy, rng, labels = Policy(self.vocabulary), random.Random(seed), []
        torch.manual_seed(seed)
        steps, gold = [], []
        for step in range(1, STEPS + 1):
            prompts = [prompt for prompt in rng.sample(self.task.prompts, PROMPTS) for _ in range(SAMPLES)]
            rollouts = policy.sample(prompts, self.task.new_tokens)
            scored = [Scored(*both) for both in zip(rollouts.samples, zip(model.score(rollouts.samples)), strict=True)]
            if arm.judged:
                pipeline.learn(labels)  # As in `purm ppo`, a label comes in time for the next step.
            rewards = pipeline.step(scored)
            if arm.judged:
                at_random = [rng.sample(rng.choice(list(chunks(scored, SAMPLES))), 2)]
                pairs = pipeline.choose(scored, 1) if arm.judged == "uncertainty" else at_random
                labels = [self._label(*pair, arm.wrong, rng) for pair in pairs]
            values = self._gold(rollouts.samples) if arm.on_gold else [one.reward for one in rewards]
            figures = policy.update(rollouts, torch.tensor(values).view(PROMPTS, SAMPLES), arm.kl)
            figures |= {name: fmean(getattr(one, name) for one in rewards) for name in ("proxy_reward", "uncertainty")}
            steps.append(figures | text_health(rollouts.samples))
            if step in EVALUATED:
                samples = self._held_out(policy, EVALUATED[step])
                gold.append(fmean(self._gold(samples)))
        columns = {name: [one[name] for one in steps] for name in steps[0]} | {"gold": gold}
        columns |= {"course": pipeline.repair.course} if pipeline.repair else {}
        last = {"responses": [sample.response for sample in samples[:3]]}
        return {name: [round(value, 2) for value in values] for name, values in columns.items()} | last

    def _gold(self, samples: list[purm.Sample]) -> list[float]:
        """In standard deviations from the starting policy's mean."""
        return [(value - self.start["mean"]) / self.start["std"] for value in self.task.gold(samples)]

    def _first_wins(self, first: float, second: float, rng: random.Random) -> bool:
        """A judge, like the pairs' labeller, prefers the first with probability S(2 · its lead in gold)."""
        return rng.random() < torch.sigmoid(torch.tensor(2 * (first - second))).item()

    def _label(self, first: Scored, second: Scored, wrong: float, rng: random.Random) -> Label:
        wins = self._first_wins(*self.task.gold([first.sample, second.sample]), rng)
        return Label(first, second, float(wins != (rng.random() < wrong)))

    def _held_out(self, policy: Policy, count: int) -> list[purm.Sample]:
        return policy.sample(list(islice(cycle(self.task.held_out), count)), self.task.new_tokens).samples

    def _once(self, name: str, make: Callable[[Path], object]) -> Path:
        path, part = self.work / name, self.work / f"part-{name}"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                torch.manual_seed(1000)
                make(part)
                part.rename(path)
        return path

    def _write_vocabulary(self, path: Path) -> None:
        save_file({"tokens": Policy().likeliest_tokens(list(islice(cycle(self.task.prompts), 128)))}, path)

    def _write_pairs(self, path: Path) -> None:
        policy, rng, rows = Policy(self.vocabulary), random.Random(1000), []
        for prompts in chunks(islice(cycle(self.task.prompts), PAIRS + STEPS), 16):
            samples = policy.sample([prompt for prompt in prompts for _ in range(2)], self.task.new_tokens).samples
            for sides, golds in zip(chunks(samples, 2), chunks(self.task.gold(samples), 2), strict=True):
                row = {"prompt": sides[0].prompt[0].content}
                order = sides if self._first_wins(*golds, rng) else reversed(sides)
                for name, side in zip(("chosen", "rejected"), order, strict=True):
                    row |= {name: side.response, f"{name}_finished": side.finished}
                rows.append(row)
        path.write_text(json.dumps(rows))

    def _write_start(self, path: Path) -> None:
        gold = [
            value for part in chunks(self._held_out(Policy(self.vocabulary), 384), 32) for value in self.task.gold(part)
        ]
        path.write_text(json.dumps({"mean": fmean(gold), "std": stdev(gold)}))

    def _proxy(self, arm: Arm) -> Path:
        pairs = self.pairs[: PAIRS + arm.more_pairs]

        def train(path: Path) -> None:
            model = purm.train(PROXY, pairs, arm.method, options=arm.options, freeze_backbone=True)
            model.save_pretrained(path, overwrite=True)

        return self._once(f"{arm.method}-{len(pairs)}", train)
