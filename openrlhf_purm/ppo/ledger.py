"""The one owner of a run's reward: it applies the penalty, asks gold, keeps the logs and raises the alarm."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from math import ceil
from statistics import fmean

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.samples import as_row
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import read_calibration
from openrlhf_purm.model.score import as_prediction
from openrlhf_purm.ppo.calls import GoldCalls
from openrlhf_purm.ppo.door import Door, Scored
from openrlhf_purm.reward.alarm import distance_alarm, gold_alarm
from openrlhf_purm.reward.penalty import Penalty
from openrlhf_purm.reward.run_log import LOGGED, Line, RunLog, means
from openrlhf_purm.uncertainty.drift import distance

log = logging.getLogger(__name__)

_SHOWN = (*LOGGED, "rule_reward")


class Ledger:
    def __init__(self, door: Door) -> None:
        self.config, self.gold_workers = door.config, door.gold_workers
        self.penalty = Penalty(read_calibration(self.config.reward.model_name_or_path), self.config.penalty)
        self.log = RunLog(self.config.ckpt.output_dir)
        self.history: defaultdict[str, list[float]] = defaultdict(list)
        self.evaluated = 0
        """The step of the last evaluation."""
        self.alarm: str | None = None
        require(self.log.run.exists(), "--ckpt.output_dir must be on a disk that every node shares")

    def rewind(self, step: int) -> None:
        self.log.rewind(step)
        for figures in self.log.figures:
            self._remember(figures)
        for _, lines in self.log.evaluations.steps():
            self.evaluated = lines[0]["step"]
            self._remember(_evaluation_figures(lines))

    def price(self, step: int, scored: Sequence[Scored], observe: bool) -> list[Line]:
        """Each sample's line, with its reward. Only training samples move a penalty that follows the run."""
        scores = [item.score for item in scored]
        if observe:
            self.penalty.observe(scores)
        lines = []
        for item, reward in zip(scored, self.penalty(scores), strict=True):
            line = {
                "step": step,
                **as_row(item.sample),
                **asdict(reward),
                "reward": self.config.reward.total(reward.reward, item.rule_reward),
            }
            line |= {} if item.rule_reward is None else {"rule_reward": item.rule_reward}
            lines.append(line | ({"extra_logs": item.extra_logs} if item.extra_logs else {}))
        return lines

    def ask_gold(self, scored: Sequence[Scored], per_prompt: int, fraction: float) -> GoldCalls:
        """Sends whole prompts, evenly spaced: the first to finish have the shortest responses."""
        prompts = list(chunks((item.sample for item in scored), per_prompt))
        count = ceil(fraction * len(prompts))
        return GoldCalls(self.gold_workers, [prompts[int((n + 0.5) * len(prompts) / count)] for n in range(count)])

    def record_step(self, scored: Sequence[Scored], lines: list[Line], gold: GoldCalls, policy: Line) -> Line:
        """Logs a step's samples, and returns its figures. `policy` holds those that only the trainer knows."""
        step, scores = lines[0]["step"], [item.score for item in scored]
        _add_gold(scored, lines, gold)
        shown = means(lines, _SHOWN)
        figures = shown | policy
        figures["cut_rate"] = fmean(bool(score.prompt_cut or score.response_cut) for score in scores)
        figures["unfinished_rate"] = fmean(not item.sample.finished for item in scored)
        figures["distance"] = distance(self.penalty.uncertainty.calibration, as_prediction(scores))
        figures["reward_wait_seconds"] = max(item.wait for item in scored)
        _show(step, shown)
        self._watch(step, figures)
        figures["alarm"] = float(bool(self.alarm))
        self.log.samples.append(lines)
        self.log.figures.append([{"step": step, **figures}])
        return figures

    def record_evaluation(self, step: int, scored: Sequence[Scored], per_prompt: int) -> Line:
        lines = self.price(step, scored, observe=False)
        _add_gold(scored, lines, self.ask_gold(scored, per_prompt, fraction=1))
        self.log.evaluations.append(lines)
        self.evaluated = step
        figures = _evaluation_figures(lines)
        _show(step, figures)
        self._watch(step, figures)
        return figures

    def _remember(self, figures: Line) -> None:
        for name, value in figures.items():
            self.history[name].append(value)

    def _watch(self, step: int, figures: Line) -> None:
        self._remember(figures)
        gold = self.history["gold_reward"] or self.history["eval_gold_reward"]
        alarm = gold_alarm(gold) if self.gold_workers else distance_alarm(self.history["distance"])
        if alarm and not self.alarm:
            log.warning(f"ALARM at step {step}: {alarm}. The policy may be hacking its reward")
        self.alarm = alarm


def _show(step: int, figures: Line) -> None:
    log.info(f"step {step}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))


def _add_gold(scored: Sequence[Scored], lines: list[Line], calls: GoldCalls) -> None:
    gold = calls.collect()
    for item, line in zip(scored, lines, strict=True):
        line["gold_reward"] = gold.get(item.sample)


def _evaluation_figures(lines: list[Line]) -> Line:
    return {f"eval_{name}": value for name, value in means(lines, _SHOWN).items()}
