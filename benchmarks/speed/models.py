"""The model that everyone runs: as our checkpoint, and as the sequence classifier that `purm export` makes of it."""

from pathlib import Path

import torch
from torch.utils.benchmark import Timer

from benchmarks.shapes import SHAPES, random_model
from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.export import export
from openrlhf_purm.model.forward import layers
from openrlhf_purm.onednn import linear
from openrlhf_purm.uncertainty.calibration import Calibration


def write_models(name: str, runtime: RuntimeConfig, samples: list[Sample], folder: Path) -> RewardModel:
    """A random head, calibrated on the first few `samples`."""
    torch.manual_seed(0)
    if name in SHAPES:
        model = random_model(name, runtime, samples)
    else:
        model = RewardModel.from_backbone(name, "bt", runtime=runtime)
    for weight in model.head.parameters():
        torch.nn.init.normal_(weight, std=0.01)
    prediction = model.predict(model.embed([item.windows[0] for item in model.render(samples[:8])]))
    model.calibration = Calibration.fit(prediction, torch.arange(8).view(4, 2), torch.full((4,), 0.5))
    model.save_pretrained(folder / "ours")
    export(model, folder / "classifier")
    return model


def matmul_limit(model: RewardModel) -> float:
    """Tokens a second, if scoring were nothing but one batch through each linear layer."""
    weights = [part.weight for part in layers(model.backbone)[0].modules() if isinstance(part, torch.nn.Linear)]
    inputs = [weight.new_ones(model.token_budget, weight.shape[1]).normal_() for weight in weights]
    scope = {"layer": lambda: list(map(linear, inputs, weights))}
    timer = Timer("layer()", globals=scope, num_threads=torch.get_num_threads())
    with torch.no_grad():
        return model.token_budget / (timer.blocked_autorange(min_run_time=1).median * len(layers(model.backbone)))
