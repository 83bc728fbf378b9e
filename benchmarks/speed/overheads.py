"""python -m benchmarks.speed.overheads: what the penalties cost beside scoring, and how soon `purm --help` answers."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.markdown import markdown
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model.score import Score, as_prediction
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.penalty import Penalty
from openrlhf_purm.uncertainty.calibration import Calibration
from openrlhf_purm.uncertainty.overlap import bhattacharyya

STEP, WIDTH = 1024, 576
"""Samples in a step, and SmolLM2-135M's features."""


def milliseconds(work: Callable[[], object], rounds: int = 7) -> str:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - start))
    return f"{median(times):,.1f} ({min(times):,.1f} to {max(times):,.1f})"


def predictions(count: int, width: int = WIDTH) -> Prediction:
    return Prediction(torch.randn(count), torch.randn(count, width), 0.7 * (0.3 * torch.randn(count)).exp())


def step(penalty: Penalty) -> None:
    penalty.observe(scores)
    penalty(scores)


def pair_by_pair(window: Prediction) -> torch.Tensor:
    """The paper's way."""
    new = as_prediction(scores)
    each = zip(new.mean, new.std, strict=True)
    return torch.stack([bhattacharyya(mean, std, window.mean, window.std).mean() for mean, std in each])


torch.manual_seed(0)
calibration = Calibration.fit(predictions(4096), torch.arange(4096).view(-1, 2), torch.full((2048,), 0.7))
drawn = predictions(STEP)
scores = [
    Score(mean, mean, std, features, 0, 0)
    for mean, std, features in zip(drawn.mean.tolist(), drawn.std.tolist(), drawn.features.numpy(), strict=True)
]
rows = [
    [name.capitalize(), milliseconds(partial(step, Penalty(calibration, PenaltyConfig(name)))), ""]
    for name in ("posterior", "drift")
]
for size in (1000, 1_000_000):
    penalty, window = Penalty(calibration, PenaltyConfig("overlap", window=size)), predictions(size, 0)
    penalty.uncertainty.observe(window)
    error = (penalty.uncertainty(drawn) - pair_by_pair(window)).abs().max()
    rows.append([f"Overlap with a window of {size:,}", milliseconds(partial(step, penalty)), f"{error:.0e}"])
    rows.append(["The same, pair by pair", milliseconds(partial(pair_by_pair, window), 3), ""])
ask_for_help = partial(
    subprocess.run, [Path(sys.executable).with_name("purm"), "--help"], capture_output=True, check=True
)
rows.append(["`purm --help`", milliseconds(ask_for_help), ""])
print(markdown(f"A step of {STEP:,} samples", ["Work", "Milliseconds", "Largest error"], rows))
