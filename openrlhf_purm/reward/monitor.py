"""Monitors a run: logs each step's samples and metrics, and raises the reward hacking alarm."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from openrlhf_purm.data.samples import as_row
from openrlhf_purm.model.score import as_prediction
from openrlhf_purm.reward.alarm import WINDOW, gold_alarm, text_alarm, text_health
from openrlhf_purm.reward.pipeline import Reward, Scored
from openrlhf_purm.reward.repair import Repair
from openrlhf_purm.reward.run_log import LOGGED, Line, RunLog, means
from openrlhf_purm.uncertainty import Calibration
from openrlhf_purm.uncertainty.drift import distance

log = logging.getLogger(__name__)

_SHOWN = (*LOGGED, "rule_reward", "repair")


class Monitor:
    def __init__(
        self, run_log: RunLog, calibration: Calibration | None, has_gold: bool, repair: Repair | None = None
    ) -> None:
        """`calibration` is the first reward model's."""
        self.log, self.calibration, self.has_gold, self.repair = run_log, calibration, has_gold, repair
        self.history: defaultdict[str, list[float]] = defaultdict(list)
        self.evaluated = -1
        """The step of the last evaluation."""
        self.alarm: str | None = None

    def rewind(self, step: int) -> None:
        self.log.rewind(step)
        for figures in self.log.figures:
            self._remember(figures)
        for self.evaluated, lines in self.log.evaluations.steps():  # noqa: B020
            self._remember(_evaluation_figures(lines))

    @property
    def trusts_reward(self) -> bool:
        """Whether the reward can be used to choose the best policy: the alarm has never fired, or there is a judge."""
        return bool(self.repair) or not any(self.history["alarm"])

    def repaired_reward(self, step: int) -> float | None:
        """Returns the mean reward of the `WINDOW` steps that end at `step`, recomputed with the latest repair."""
        assert self.repair
        course = self.repair.course
        end = len(course) - (len(self.history["reward"]) - step)
        return fmean(course[:end][-WINDOW:]) if 0 < end <= len(course) else None

    def record_step(
        self, step: int, scored: Sequence[Scored], rewards: Sequence[Reward], own_logs: Sequence[Line], others: Line
    ) -> Line:
        """Logs a step and returns its metrics. `own_logs` come from the user's reward, and `others` from the
        trainer."""
        lines = _lines(step, scored, rewards, own_logs)
        _show(step, means(lines, _SHOWN))
        figures = _means(lines) | others
        figures["cut_rate"] = fmean(bool(reward.prompt_cut or reward.response_cut) for reward in rewards)
        figures["unfinished_rate"] = fmean(not item.sample.finished for item in scored)
        figures |= text_health([item.sample for item in scored])
        if self.calibration:
            figures["distance"] = distance(self.calibration, as_prediction([item.scores[0] for item in scored]))
        self._watch(step, figures)
        figures["alarm"] = float(bool(self.alarm))
        self.history["alarm"].append(figures["alarm"])
        self.log.samples.append(lines)
        self.log.figures.append([{"step": step, **figures}])
        return figures

    def record_evaluation(
        self, step: int, scored: Sequence[Scored], rewards: Sequence[Reward], own_logs: Sequence[Line]
    ) -> Line:
        lines = _lines(step, scored, rewards, own_logs)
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
        alarm = gold_alarm(gold) if self.has_gold else text_alarm(self.history)
        if self.repair and not self.has_gold:
            alarm = alarm or gold_alarm(self.repair.course, "the reward, as the judge has repaired it,")
        if alarm and not self.alarm:
            log.warning(f"ALARM at step {step}: {alarm}. The policy may be hacking its reward")
        self.alarm = alarm


def _lines(step: int, scored: Sequence[Scored], rewards: Sequence[Reward], own_logs: Sequence[Line]) -> list[Line]:
    return [
        {"step": step, **as_row(item.sample), **dict.fromkeys(LOGGED), **reward.figures()}
        | ({"extra_logs": logs} if logs else {})
        for item, reward, logs in zip(scored, rewards, own_logs, strict=True)
    ]


def _means(lines: list[Line]) -> Line:
    """Returns the means of the standard metrics and of the per-model metrics, whose names contain a slash."""
    return means(lines, [*_SHOWN, *(name for name in lines[0] if "/" in name)])


def _evaluation_figures(lines: list[Line]) -> Line:
    return {f"eval_{name}": value for name, value in _means(lines).items()}


def _show(step: int, figures: Line) -> None:
    log.info(f"step {step}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
