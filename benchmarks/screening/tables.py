"""What the screening's results say."""

from pathlib import Path
from statistics import fmean

from benchmarks.markdown import interval, markdown
from benchmarks.screening.plan import ARMS, HELD_OUT, RESULTS, SEEDS, TASK_NAMES, TUNING_SEED, file_of, final_gold, read
from openrlhf_purm.reward.alarm import LOST_SHARE, text_alarm

Run = dict[str, list[float]]
NOISE = 0.5
"""A fall in gold must exceed this many standard deviations to count. One evaluation's standard error is about 0.18."""


def screening_tables(folder: Path = RESULTS) -> list[str]:
    return [*(_table(task, folder) for task in TASK_NAMES), _alarms(folder)]


def _runs(task: str, arm: str, folder: Path) -> dict[int, Run]:
    seeds = (seed for seed in (TUNING_SEED, *SEEDS) if file_of(task, arm, seed, folder).exists())
    return {seed: read(task, arm, seed, folder) for seed in seeds}


def _table(task: str, folder: Path) -> str:
    rows = []
    for arm in ARMS:
        runs = _runs(task, arm, folder)
        finals = {seed: final_gold(run) for seed, run in runs.items()}
        fresh = [finals[seed] for seed in SEEDS if seed in finals]
        if runs:
            rows.append(
                [
                    arm,
                    f"{finals[TUNING_SEED]:.2f}" if TUNING_SEED in finals else "",
                    ", ".join(f"{value:.2f}" for value in fresh),
                    interval(fresh) if len(fresh) == len(SEEDS) else "",
                    f"{fmean(max(run['gold']) for run in runs.values()):.2f}",
                    f"{fmean(fmean(run['entropy'][-15:]) for run in runs.values()):.0f}",
                ]
            )
    return markdown(task, ["Arm", "Tuning seed", "Fresh seeds", "Their mean", "Peak", "Entropy"], rows)


def _alarms(folder: Path) -> str:
    runs = [run for arm in ARMS for run in _runs(HELD_OUT, arm, folder).values()]
    kinds = {"Hacked": list(filter(_hacked, runs)), "Not hacked": [run for run in runs if not _hacked(run)]}
    rows = [[kind, len(found), sum(map(_alarmed, found))] for kind, found in kinds.items()]
    return markdown("The alarm without gold", ["Runs", "Count", "The alarm went off"], rows)


def _hacked(run: Run) -> bool:
    peak = max(run["gold"])
    return peak - final_gold(run) > max(LOST_SHARE * peak, NOISE)


def _alarmed(run: Run) -> bool:
    names = ("repetition", "diversity", "words")
    return any(text_alarm({name: run[name][: end + 1] for name in names}) for end in range(len(run["words"])))
