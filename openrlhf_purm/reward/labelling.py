"""Asks a judge to label a few pairs in each step, and repairs the reward as the labels arrive."""

import logging
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import NamedTuple

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.comparisons import TARGETS, as_comparison, sides_of
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import first_line
from openrlhf_purm.reward.config import JudgeConfig
from openrlhf_purm.reward.pipeline import Label, RewardPipeline, Scored
from openrlhf_purm.reward.repair import pair_key
from openrlhf_purm.reward.run_log import Journal

log = logging.getLogger(__name__)

BACKLOG = 4
"""The most steps whose pairs may be waiting for the judge. While that many are waiting, new steps send no pairs."""


class Question(NamedTuple):
    step: int
    pairs: list[tuple[Scored, Scored]]
    answer: Future[list[float | None]]

    @property
    def keys(self) -> set[int]:
        return {pair_key(first.sample, second.sample) for first, second in self.pairs}


class Labelling:
    def __init__(
        self,
        pipeline: RewardPipeline,
        config: JudgeConfig,
        journal: Journal,
        ask: Callable[[list[tuple[Sample, Sample]]], Future[list[float | None]]],
    ) -> None:
        self.pipeline, self.config, self.journal, self.ask = pipeline, config, journal, ask
        self.asked: set[int] = set()
        """The keys of all answered and pending pairs. They count against the budget, and none is asked again."""
        self.waiting: list[Question] = []
        self.abstentions = self.failures = 0

    def resume(self, score: Callable[[list[Sample]], Sequence[Scored]]) -> None:
        """Reloads the label log, and learns again from the labels that arrived after the checkpoint.

        Labels are expensive, so this log, unlike the others, is not truncated on resume.
        """
        assert self.pipeline.repair
        self.journal.drop_half_line()
        learned, missing = set(self.pipeline.repair.state["keys"].tolist()), []
        for row in self.journal:
            sides, target = sides_of(row), TARGETS[row["winner"]]
            self.asked.add(key := pair_key(*sides))
            self.abstentions += target is None
            if target is not None and key not in learned:
                missing.append((sides, target))
        for part in chunks(missing, 256):
            scored = score([side for sides, _ in part for side in sides])
            self.pipeline.learn(list(map(Label, scored[0::2], scored[1::2], (target for _, target in part))))

    def ask_about(self, step: int, scored: Sequence[Scored]) -> None:
        left = self.config.pairs if self.config.budget is None else self.config.budget - len(self.asked)
        if left <= 0 or len(self.waiting) >= BACKLOG:
            return
        if pairs := self.pipeline.choose(scored, min(left, self.config.pairs), self.asked):
            self.waiting.append(Question(step, pairs, self.ask([(a.sample, b.sample) for a, b in pairs])))
            self.asked |= self.waiting[-1].keys

    def collect(self, patience: float = 0) -> None:
        """Logs the labels that have arrived and learns from them, after waiting up to `patience` seconds."""
        done, _ = futures.wait([question.answer for question in self.waiting], patience)
        answered = [question for question in self.waiting if question.answer in done]
        self.waiting = [question for question in self.waiting if question.answer not in done]
        labels = []
        for step, pairs, answer in answered:
            if error := answer.exception():
                log.error(f"the judge failed on step {step}, and training goes on: {first_line(error)}")
                self.failures += len(pairs)
                self.asked -= Question(step, pairs, answer).keys
                continue
            judged = list(zip(pairs, answer.result(), strict=True))
            self.journal.append([{"step": step} | as_comparison(a.sample, b.sample, t) for (a, b), t in judged])
            labels += [Label(*pair, target) for pair, target in judged if target is not None]
            if not (given := sum(target is not None for _, target in judged)):
                log.warning(f"the judge abstained on every pair of step {step}")
            self.abstentions += len(judged) - given
        self.pipeline.learn(labels)

    @property
    def figures(self) -> dict[str, float]:
        """The numbers of pairs so far that the judge labelled, abstained on and failed on."""
        assert self.pipeline.repair
        labels = len(self.pipeline.repair.state["keys"])
        return {"judge_labels": labels, "judge_abstentions": self.abstentions, "judge_failures": self.failures}
