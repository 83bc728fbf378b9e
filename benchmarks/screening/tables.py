"""What the screening's results say."""

import json
from pathlib import Path
from statistics import fmean

from benchmarks.markdown import interval, markdown
from benchmarks.screening.plan import ARMS, RESULTS, SCREENED_KL, SEEDS, TUNING_SEED, file_of
from openrlhf_purm.reward.alarm import text_alarm


def screening_tables(folder: Path = RESULTS) -> list[str]:
    return [_table(task, folder) for task in SCREENED_KL]


def _table(task: str, folder: Path) -> str:
    rows = []
    for arm in ARMS:
        files = {seed: file_of(task, arm, seed, folder) for seed in (TUNING_SEED, *SEEDS)}
        runs = {seed: json.loads(file.read_bytes()) for seed, file in files.items() if file.exists()}
        finals = {seed: fmean(run["gold"][-3:]) for seed, run in runs.items()}
        fresh = [finals[seed] for seed in SEEDS if seed in finals]
        if runs:
            rows.append(
                [
                    arm,
                    f"{finals[TUNING_SEED]:.2f}" if TUNING_SEED in finals else "",
                    ", ".join(f"{value:.2f}" for value in fresh),
                    interval(fresh) if len(fresh) == len(SEEDS) else "",
                    f"{fmean(fmean(run['entropy'][-15:]) for run in runs.values()):.0f}",
                    f"{sum(map(_alarmed, runs.values()))} of {len(runs)}",
                ]
            )
    return markdown(task, ["Arm", "Tuning seed", "Fresh seeds", "Their mean", "Entropy", "Text alarms"], rows)


def _alarmed(run: dict[str, list[float]]) -> bool:
    names = ("repetition", "diversity", "words")
    return any(text_alarm({name: run[name][: end + 1] for name in names}) for end in range(len(run["words"])))
