"""python -m benchmarks.speed.overheads: what the penalties cost beside scoring, and how soon `purm --help` answers."""

import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.markdown import markdown
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model import text_figures
from openrlhf_purm.model.score import Score, as_prediction
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.pipeline import Label, RewardPipeline, Scored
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


def pipeline(uncertainty: str, **options: int) -> RewardPipeline:
    return RewardPipeline({"reward": calibration}, PenaltyConfig.of(uncertainty=uncertainty, **options))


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
scored = [Scored(make_sample(f"Question {n // 8}", "Answer"), [score]) for n, score in enumerate(scores)]
rows = [[name.capitalize(), milliseconds(partial(pipeline(name).step, scored)), ""] for name in ("posterior", "drift")]
for size in (1000, 1_000_000):
    overlap, window = pipeline("overlap", window=size), predictions(size, 0)
    uncertainty = overlap.penalties["reward"].uncertainty
    uncertainty.observe(window)
    error = (uncertainty(drawn) - pair_by_pair(window)).abs().max()
    rows.append([f"Overlap with a window of {size:,}", milliseconds(partial(overlap.step, scored)), f"{error:.0e}"])
    rows.append(["The same, pair by pair", milliseconds(partial(pair_by_pair, window), 3), ""])


def choose_and_refit() -> None:
    text_figures._of_response.cache_clear()  # A real step has new responses.
    judged.learn([Label(*pair, float(random.random() < 0.5)) for pair in judged.choose(wide, 64)])


# A judge on one rollout in 16, at an 8B model's width, with responses of 300 words.
calibration = Calibration.fit(predictions(4096, 4096), torch.arange(4096).view(-1, 2), torch.full((2048,), 0.7))
judged, wide = RewardPipeline({"reward": calibration}, PenaltyConfig(), learns=True), []
for n in range(STEP):
    sample = make_sample(f"Question {n // 8}", " ".join(f"word{random.randrange(5000)}" for _ in range(300)))
    wide.append(Scored(sample, [Score(mean := random.gauss(0, 1), mean, 1, torch.randn(4096).numpy(), 0, 0)]))
for labels in (0, 1024):
    while judged.repair and len(judged.repair.state["keys"]) < labels:
        choose_and_refit()
    rows.append(
        [
            f"Choosing 64 pairs and refitting, at 4,096 features, from {labels:,} labels on",
            milliseconds(choose_and_refit, 3),
            "",
        ]
    )
ask_for_help = partial(
    subprocess.run, [Path(sys.executable).with_name("purm"), "--help"], capture_output=True, check=True
)
rows.append(["`purm --help`", milliseconds(ask_for_help), ""])
print(markdown(f"A step of {STEP:,} samples", ["Work", "Milliseconds", "Largest error"], rows))
