"""The checkpoint format: safetensors and JSON."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from jinja2 import TemplateError
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from openrlhf_purm.disk import CONFIG_FILE, read_json
from openrlhf_purm.errors import UserError, first_line, require
from openrlhf_purm.folders import CALIBRATION_FILE
from openrlhf_purm.uncertainty.calibration import Calibration

FORMAT_VERSION = 2
ADAPTER_FILE = "adapter_config.json"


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
        width: int = 0,
        max_len: int = 2048,
        corrected: bool = False,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # The call above clears the attention and experts settings of every sub-config that is already there.
        # A backbone with no attention setting builds no mask, so it is attached only now.
        self.backbone = AutoConfig.for_model(**backbone) if isinstance(backbone, dict) else backbone
        self.method = method
        self.options = options or {}
        self.pooling = pooling
        self.width = width
        self.max_len = max_len
        self.corrected = corrected
        self.format_version = format_version


@contextmanager
def loading(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turns the many ways in which a model fails to load into one short error."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError, TemplateError) as error:
        hint = "" if Path(name).exists() else "there is no such folder, and the hub says: "
        raise UserError(f"cannot load the model {name}: {hint}{first_line(error)}") from error


def find_file(name: str | os.PathLike[str], file: str, **hub: Any) -> str | None:
    """The path of one of a model's files, fetched from the hub if need be, or None if it has no such file."""
    with loading(name):
        return cached_file(str(name), file, _raise_exceptions_for_missing_entries=False, **hub)


def read_config(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """A model's config, or a bare adapter's."""
    path = find_file(name, CONFIG_FILE, **hub) or find_file(name, ADAPTER_FILE, **hub)
    require(path, f"{name} is not a model: it has no {CONFIG_FILE}")
    config = read_json(Path(str(path)))
    version = config.get("format_version") if config.get("model_type") == RewardModelConfig.model_type else 0
    require(version <= FORMAT_VERSION, f"{name} has format version {version}. Upgrade openrlhf-purm to open it")
    return config


def check_files(name: str, **hub: Any) -> None:
    """Requires the tokenizer's files. Without them transformers would use defaults, and the scores would be wrong."""
    for file in ("tokenizer_config.json", "chat_template.jinja"):
        path = find_file(name, file, **hub)
        require(path and Path(path).stat().st_size, f"{name} is damaged: {file} is missing or empty")


def read_calibration(name: str | os.PathLike[str], **hub: Any) -> Calibration | None:
    """Returns None for a model that another tool trained."""
    if read_config(name, **hub).get("model_type") != RewardModelConfig.model_type:
        return None
    with loading(name):
        return Calibration.load(cached_file(str(name), CALIBRATION_FILE, **hub))
