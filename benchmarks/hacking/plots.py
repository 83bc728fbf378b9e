"""Gold against the step and against KL. A thin line is a seed, and a thick one their mean."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.hacking.results import Results

SHOWN = {
    "bt": ("No defence (BT)", "#d55e00"),
    "purm-paper": ("PURM's recipe", "#e69f00"),
    "kl": ("KL, tuned for the task", "#009e73"),
    "excess": ("Excess with KL", "#0072b2"),
}
TITLES = {
    "A": "Task A, used in development\npolicy 14M, frozen proxy 23M",
    "B": "Task B, used in development\npolicy 31M, fine-tuned proxy 18M",
    "C": "Task C, held out\npolicy 31M, fine-tuned proxy 8M",
}
AXES = {"step": "PPO step", "kl": "KL from the starting policy (nats)"}


def plot(tasks: list[Results], against: str, path: Path) -> None:
    figure = Figure(figsize=(11.5, 3.9), layout="constrained")
    for results, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        for arm in filter(results.confirmed().get, SHOWN):
            label, colour = SHOWN[arm]
            lines = [
                np.array([run["gold"].steps if against == "step" else run[against].smoothed, run["gold"].smoothed])
                for run in results.confirmed()[arm]
            ]
            for line in lines:
                axes.plot(*line, color=colour, alpha=0.35, linewidth=0.9)
            shared = min(line.shape[1] for line in lines)
            axes.plot(*np.mean([line[:, :shared] for line in lines], axis=0), color=colour, linewidth=2.4, label=label)
        axes.set(title=TITLES[results.task], xlabel=AXES[against], ylabel="Gold (standard deviations)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(SHOWN), frameon=False)
    figure.savefig(path, dpi=110)
