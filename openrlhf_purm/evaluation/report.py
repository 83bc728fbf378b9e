"""One HTML file that shows runs side by side. It has no script and loads nothing."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment
from matplotlib.figure import Figure

from openrlhf_purm.evaluation.curves import SMOOTHING, Run

_PANELS = {"proxy_reward": "Proxy reward r", "gold_reward": "Gold reward", "uncertainty": "Uncertainty u"}
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def plot(runs: Sequence[Run]) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for index, run in enumerate(runs):
            colour = _COLOURS[index % len(_COLOURS)]
            label = f"{run.name} ({run.recipe})".replace("$", r"\$")
            axes.plot(run.steps, run.curves[name], color=colour, alpha=0.25, linewidth=1)
            axes.plot(run.steps, run.smoothed(name), color=colour, linewidth=2, label=label)
        axes.set(title=title, xlabel="PPO step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def write_report(runs: Sequence[Run], path: Path, introduction: str = "") -> None:
    image = io.BytesIO()
    plot(runs).savefig(image, format="svg")
    template = Environment(autoescape=True).from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = template.render(
        runs=runs,
        colours=_COLOURS,
        introduction=introduction,
        smoothing=SMOOTHING,
        image=base64.b64encode(image.getvalue()).decode(),
    )
    path.write_text(page, "utf-8")
