"""The checkpoint format: safetensors and JSON written whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from openrlhf_purm.errors import UserError, first_line
from openrlhf_purm.uncertainty.calibration import Calibration

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
CALIBRATION_FILE = "calibration.safetensors"


class RewardModelConfig(PreTrainedConfig):
    model_type = "purm_reward_model"
    sub_configs: ClassVar = {"backbone": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        backbone: Any = None,
        method: str = "purm",
        options: dict[str, Any] | None = None,
        pooling: str = "last",
        max_len: int = 2048,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        self.backbone = AutoConfig.for_model(**backbone) if isinstance(backbone, dict) else backbone
        self.method = method
        self.options = options or {}
        self.pooling = pooling
        self.max_len = max_len
        self.format_version = format_version
        super().__init__(**kwargs)


@contextmanager
def loading(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turns the many ways in which a model fails to load into one short error."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        hint = "" if Path(name).exists() else "there is no such folder, and the hub says: "
        raise UserError(f"cannot load the model {name}: {hint}{first_line(error)}") from error


def read_config(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    with loading(name):
        return json.loads(Path(cached_file(str(name), CONFIG_FILE, **hub)).read_bytes())


def check_reward_model(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """The config of a checkpoint that this release can open."""
    config = read_config(name, **hub)
    if config.get("model_type") != RewardModelConfig.model_type:
        kind = (config.get("architectures") or [config.get("model_type")])[0]
        raise UserError(f"{name} ({kind}) has no reward head that `purm train` wrote. Train one on it first")
    if config["format_version"] > FORMAT_VERSION:
        raise UserError(f"{name} has format version {config['format_version']}. Upgrade openrlhf-purm to open it")
    return config


def read_calibration(name: str | os.PathLike[str], **hub: Any) -> Calibration:
    with loading(name):
        return Calibration.load(cached_file(str(name), CALIBRATION_FILE, **hub))


def check_output(folder: Path, overwrite: bool) -> None:
    """Refuses a folder in which saving would fail, or would replace something that the user did not give up."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    if (folder / CONFIG_FILE).exists():
        if not (folder / CALIBRATION_FILE).exists():
            raise UserError(f"{folder} holds a model that is not a reward model of ours. Choose another folder")
        if not overwrite:
            raise UserError(f"{folder} already holds a model. Choose another folder, or pass --ckpt.overwrite")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder to write a model to. Once it is whole and on disk, it replaces the model in `folder`.

    A folder is a model only while it has a config, so that goes first and comes back last. Other files stay.
    """
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        yield staging
        files = sorted(staging.iterdir(), key=lambda path: path.name == CONFIG_FILE)
        for path in filter(Path.is_file, files):
            with path.open("rb") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging)
        raise
    for path in [folder / CONFIG_FILE, *folder.glob("model*.safetensors*")]:
        path.unlink(missing_ok=True)
    for path in files:
        path.replace(folder / path.name)
    staging.rmdir()
