"""Train, calibrate, evaluate and compare reward models in Python, with no flags or files.

`pairs` is a `datasets.Dataset`, a pandas table or a list of dictionaries, in any layout that a file may have. It may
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
    """A new, calibrated reward model, as `purm train` makes it. `model` is a backbone, or a reward model to go on from.

    The model's accuracy on `test`, which is held-out pairs, goes into its card.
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
    """The same model with an uncertainty, as `purm calibrate` gives it. The one that was passed stays as it is."""
    calibrated = copy.copy(model) if isinstance(model, RewardModel) else RewardModel.from_pretrained(model)
    calibrate_on(calibrated, _source(pairs, columns), most_pairs)
    return calibrated


def evaluate(model: Model, pairs: Any, **columns: Any) -> dict[str, Any]:
    """The figures of `purm eval --json`."""
    return compare({"model": model}, pairs, **columns)["model"]


def compare(models: Mapping[str, Model], pairs: Any, **columns: Any) -> dict[str, dict[str, Any]]:
    """Each model's figures. All but the first have a `lead` in accuracy over the first, with a paired interval."""
    tally = Tally()
    found = evaluation.compare(RewardModels.load(models), list(_source(pairs, columns).read(tally)))
    log.info(tally.reading)
    return found


def _source(pairs: Any, columns: Mapping[str, Any]) -> PairSource:
    if not logging.getLogger("openrlhf_purm").hasHandlers():  # Or what was dropped would go unsaid.
        log_to_stderr()
    return PairSource.of(pairs, Columns(**columns))
