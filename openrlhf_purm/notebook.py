"""Train, calibrate, evaluate and compare reward models in Python, with no flags or files.

`pairs` is a `datasets.Dataset`, a pandas DataFrame or a list of dictionaries, in any supported data layout. It may
also be a file's path. Other keywords name its columns, as the `--data` flags do: `chosen_key="better"`.
"""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from openrlhf_purm.data.config import Columns, DataConfig
from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.evaluation import pairs as evaluation
from openrlhf_purm.evaluation.verdict import announce
from openrlhf_purm.logs import log_to_stderr
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.reward.in_process import RewardModels
from openrlhf_purm.training import config as settings
from openrlhf_purm.training.calibrate import calibrate_on
from openrlhf_purm.training.fit import fit

log = logging.getLogger(__name__)

Model = RewardModel | str | os.PathLike[str]


def train(
    model: Model,
    pairs: Any,
    method: str | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    freeze_backbone: bool = False,
    lora_rank: int = 0,
    epochs: int | None = None,
    batch_size: int = 128,
    learning_rate: float | None = None,
    max_len: int | None = None,
    chat_template: str | None = None,
    seed: int = 42,
    test: Any = None,
    **columns: Any,
) -> RewardModel:
    """Trains and calibrates a new reward model, as `purm train` does.

    `model` is a pretrained backbone, or a reward model to continue training from. `test` is a set of held-out pairs,
    and the accuracy on it is recorded in the model card.
    """
    source = _source(pairs, columns)
    with TemporaryDirectory() as folder:
        if isinstance(model, RewardModel):
            model.save_pretrained(model := Path(folder, "a model in memory"))
        config = settings.TrainConfig(
            model=settings.BackboneConfig(str(model)),
            data=DataConfig(dataset="", max_len=max_len, tokenizer_chat_template=chat_template),
            ckpt=settings.CheckpointConfig(Path(folder)),
            rm=settings.MethodConfig(method, dict(options or {}), freeze_backbone),
            train=settings.LoopConfig(epochs, batch_size, seed=seed),
            eval=settings.EvalConfig() if test is None else settings.EvalConfig(hold_out=0),
            adam=settings.AdamConfig(learning_rate),
            ds=settings.EngineConfig(lora=settings.LoraConfig(lora_rank)),
        )
        trained = fit(config, source)
    assert trained
    if test is not None:
        evaluation.evaluate_for_card(trained, _source(test, columns))
    announce(trained.facts.get("held_out"))
    return trained


def calibrate(model: Model, pairs: Any, *, most_pairs: int = 20_000, **columns: Any) -> RewardModel:
    """Returns a calibrated copy of the model, which can report an uncertainty, as `purm calibrate` does.

    The model that was passed in is not changed.
    """
    calibrated = copy.copy(model) if isinstance(model, RewardModel) else RewardModel.from_pretrained(model)
    calibrate_on(calibrated, _source(pairs, columns), most_pairs)
    return calibrated


def evaluate(model: Model, pairs: Any, **columns: Any) -> dict[str, Any]:
    """Evaluates a model on pairs, and returns the metrics that `purm eval --json` prints."""
    return compare({"model": model}, pairs, **columns)["model"]


def compare(models: Mapping[str, Model], pairs: Any, **columns: Any) -> dict[str, dict[str, Any]]:
    """Evaluates several models on the same pairs, and returns each model's metrics under its name.

    Every model after the first also has `lead`, its accuracy minus the first model's, with a paired 95% interval.
    """
    tally = Tally()
    found = evaluation.compare(RewardModels.load(models), list(_source(pairs, columns).read(tally)))
    log.info(tally.reading)
    return found


def _source(pairs: Any, columns: Mapping[str, Any]) -> PairSource:
    # Without a handler, the user would not be told which rows were dropped.
    if not logging.getLogger("openrlhf_purm").hasHandlers():
        log_to_stderr()
    return PairSource.of(pairs, Columns(**columns))
