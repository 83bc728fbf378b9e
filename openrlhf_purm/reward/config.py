"""Settings for the reward models, the penalty, the gold model and the judge."""

import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import urlsplit

from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.messages import parsed
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig


@dataclass(frozen=True)
class PenaltyConfig:
    uncertainty: str | None = None
    """The uncertainty u in r − λ·u: posterior (the default), drift, overlap, std, none, or one that a plugin defines.
    The name of a shaping is also accepted."""
    weight: float | None = None
    """λ, the weight of the uncertainty, or of the shaping if there is no uncertainty. Each has its own default. With 0,
    u is logged but not subtracted."""
    shaping: str | None = None
    """A penalty computed from the rewards alone: excess, par, or one that a plugin defines."""
    shaping_weight: float | None = None
    """The weight of the shaping, when it is used together with an uncertainty."""
    options: dict[str, str] = field(default_factory=dict)
    """Options of the uncertainty or shaping, as NAME VALUE …. Each is also a flag: --penalty.trusted for excess,
    --penalty.scale for par, --penalty.window for overlap, and --penalty.drift_rate and --penalty.drift_origin for
    drift."""
    raw_units: bool = False
    """Leave r and u in the model's own units, instead of standardising them."""
    reference: str | None = None
    """A file of the starting policy's responses. A stateful penalty, such as drift or par, is initialised with them
    before the first step."""

    def __post_init__(self) -> None:
        for name in ("weight", "shaping_weight"):
            require(0 <= (getattr(self, name) or 0) < math.inf, f"--penalty.{name} must be finite and not negative")

    def __str__(self) -> str:
        """Describes a resolved penalty in a few words, for logs and plots."""
        shaping = f", shaping {self.shaping} with weight {self.shaping_weight:g}" if self.shaping else ""
        return f"uncertainty {self.uncertainty}, λ = {self.weight:g}{shaping}" + ", raw units" * self.raw_units

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """Builds a config from keywords. Any keyword that is not a field goes into `options`."""
        known = {one.name: settings.pop(one.name) for one in fields(cls) if one.name in settings}
        return cls(**known | {"options": known.get("options", {}) | settings})


@dataclass(frozen=True, kw_only=True)
class ProxyConfig(RuntimeConfig):
    model_name_or_path: str = field()
    """The reward model, or several separated by commas. Write NAME=PATH to choose a model's name in the logs."""
    model_weight: tuple[float, ...] = (1.0,)
    """The weight of r − λ·u in the total reward: one value for all the reward models, or one for each."""
    rule_weight: float = 1.0
    """The weight of your own reward function, executor or reward URL in the total reward, if you give one."""

    @property
    def models(self) -> dict[str, str]:
        """Each model's path, by its name in the logs."""
        return name_models(split_sources(self.model_name_or_path))


def name_models(paths: list[str]) -> dict[str, str]:
    """Maps names to paths. A model is named after its folder, unless it is given as NAME=PATH."""
    models = {}
    for path in paths:
        name, named, rest = path.partition("=")
        if named and "/" not in name and not os.path.exists(path):  # noqa: PTH110
            models[name] = rest
        else:
            models[re.sub("[=,]", "_", PurePath(path).name) or "reward"] = path
    require(len(models) == len(paths), "two reward models have the same name. Name each, as in: helpful=A,safe=B")
    return models


@dataclass(frozen=True, kw_only=True)
class GoldConfig(RuntimeConfig):
    model_name_or_path: str | None = None
    """A reward model; a Python file that defines `score(samples)`; or the URL of an OpenAI-compatible endpoint, such
    as http://127.0.0.1:8000/v1."""
    served_model: str | None = None
    """The model name to send in requests to an endpoint."""
    prompt: str | None = None
    """A file with your own prompt for an endpoint. To rate responses, it must contain the placeholders {conversation}
    and {response}. To compare them, as a judge does, it must contain {conversation}, {first} and {second}."""
    key_variable: str = "PURM_JUDGE_KEY"
    """The environment variable that holds the endpoint's API key."""
    request: str = '{"temperature": 0, "max_tokens": 512}'
    """The other fields of each request to an endpoint, as JSON."""
    request_seconds: float = 120
    """How many seconds to wait for an endpoint's reply."""
    concurrency: int = 16
    """The most requests to send to an endpoint at the same time."""

    def __post_init__(self) -> None:
        if not self.is_endpoint:
            require(not (self.served_model or self.prompt), "served_model and prompt are only for an endpoint's URL")
            return
        address = urlsplit(str(self.model_name_or_path))
        require(
            not (address.username or address.password or address.query),
            "an endpoint's URL is logged, so it must not contain a password or a query string. Put the API key in "
            f"the environment variable {self.key_variable}",
        )
        require(self.served_model, f"say which model {self.model_name_or_path} should use, with its served_model flag")
        require(isinstance(parsed(self.request), dict), f"request must be a JSON object, not {self.request!r}")
        require(self.request_seconds > 0 and self.concurrency > 0, "request_seconds and concurrency must be positive")

    @property
    def is_endpoint(self) -> bool:
        return str(self.model_name_or_path).startswith(("http://", "https://"))

    @property
    def is_file(self) -> bool:
        return str(self.model_name_or_path).endswith(".py") and not self.is_endpoint


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(GoldConfig):
    pairs: int = 8
    """How many pairs the judge is asked to label in each step."""
    budget: int | None = None
    """The most pairs that the judge is asked to label in the whole run, counted across resumes."""
    one_order: bool = False
    """Ask an endpoint about each pair once, in a random order. By default it is asked in both orders, and the label is
    kept only if the two answers agree."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.pairs > 0 and (self.budget or 0) >= 0, "--judge.pairs must be positive, and the budget 0 or more")
