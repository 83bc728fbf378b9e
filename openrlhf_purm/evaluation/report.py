"""One HTML file that shows runs side by side. It has no script and loads nothing."""

import base64
import io
import logging
from collections.abc import Sequence
from itertools import cycle
from math import ceil
from pathlib import Path

from jinja2 import Environment
from matplotlib.figure import Figure

from openrlhf_purm.disk import write_text
from openrlhf_purm.evaluation.curves import Run

log = logging.getLogger(__name__)

_PANELS = {
    "proxy_reward": "Proxy reward r",
    "gold_reward": "Gold reward",
    "uncertainty": "Uncertainty u",
    "length": "Characters in a response",
    "repetition": "Share of repeated words",
    "response_kl": "KL from the first policy (nats)",
}
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def plot(runs: Sequence[Run]) -> Figure:
    panels = {name: title for name, title in _PANELS.items() if any(name in run.curves for run in runs)}
    rows = ceil(len(panels) / 3)
    figure = Figure(figsize=(11, 3 * rows + 0.25 * len(runs)), layout="constrained")
    for place, (name, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, place, title=title, xlabel="PPO step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        for run, colour in zip(runs, cycle(_COLOURS)):
            if curve := run.curves.get(name):
                label = f"{run.name} ({run.recipe})".replace("$", r"\$")
                axes.plot(curve.steps, curve.values, color=colour, alpha=0.25, linewidth=1)
                axes.plot(curve.steps, curve.smoothed, color=colour, linewidth=2, label=label)
                if curve is run.gold and run.onset:
                    axes.axvline(run.onset, color=colour, linestyle=":")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def write_report(runs: Sequence[Run], path: Path, introduction: str = "") -> None:
    image = io.BytesIO()
    plot(runs).savefig(image, format="svg")
    template = Environment(autoescape=True).from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = template.render(
        runs=runs,
        colours=_COLOURS,
        introduction=introduction,
        image=base64.b64encode(image.getvalue()).decode(),
    )
    write_text(path, page)
    for run in runs:
        log.info(f"{run.name}: {run.verdict()}")
