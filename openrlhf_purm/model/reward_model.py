"""A backbone, a method's head, a tokenizer and a calibration: all that a score needs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel

from openrlhf_purm.data.dialects import make_sample
from openrlhf_purm.data.rendering import Renderer, Tokens, choose_template
from openrlhf_purm.data.sample import Sample, read_messages
from openrlhf_purm.errors import ScoreError, UserError
from openrlhf_purm.methods import build_method, resolve_options
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model import checkpoint, forward
from openrlhf_purm.model.checkpoint import RewardModelConfig
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.uncertainty.calibration import Calibration

DEFAULT_RUNTIME = RuntimeConfig()
_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


@dataclass(frozen=True)
class Score:
    """What a model says about one sample. It does not depend on what else was scored."""

    mean: float
    """The reward, in standard deviations from the mean of the reference population."""
    raw_mean: float
    raw_std: float | None
    features: np.ndarray
    prompt_cut: int
    response_cut: int


class RewardModel(PreTrainedModel):
    config_class = RewardModelConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _keep_in_fp32_modules_strict = ("head", "feature_shift", "feature_scale")

    tokenizer: Any
    calibration: Calibration
    batch_tokens: int | None = None

    def __init__(self, config: RewardModelConfig, backbone: Any = None) -> None:
        super().__init__(config)
        width = config.backbone.get_text_config().hidden_size
        self.head = build_method(config.method, width, config.options).float()
        # A frozen backbone's states are standardised, since it cannot learn to suit the head.
        self.register_buffer("feature_shift", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("feature_scale", torch.ones(width, dtype=torch.float32))
        self.backbone = backbone or AutoModel.from_config(config.backbone)
        self.backbone.config.use_cache = False
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """A method initialises its own head."""

    @classmethod
    def from_backbone(
        cls,
        name: str,
        method: str = "purm",
        options: Mapping[str, Any] | None = None,
        *,
        pooling: str | None = None,
        max_len: int = 2048,
        chat_template: str | None = None,
        runtime: RuntimeConfig = DEFAULT_RUNTIME,
    ) -> Self:
        """A new head on a pretrained decoder or encoder. It can score once it is trained and calibrated."""
        options = resolve_options(method, options or {})
        checkpoint.read_config(name)
        trust = {"trust_remote_code": runtime.trust_remote_code}
        with checkpoint.loading(name):
            tokenizer = AutoTokenizer.from_pretrained(name, **trust)
            backbone = AutoModel.from_pretrained(name, dtype=_dtype(runtime), use_safetensors=True, **trust)
        if backbone.config.is_encoder_decoder:
            raise UserError(f"{name} is an encoder–decoder. A reward model needs a decoder or an encoder")
        choose_template(tokenizer, chat_template)
        pooling = pooling or forward.default_pooling(backbone.config)
        positions = getattr(backbone.config, "max_position_embeddings", None) or max_len
        max_len = min(max_len, positions, tokenizer.model_max_length)
        config = RewardModelConfig(backbone.config, method, options, pooling, max_len)
        return cls(config, backbone)._ready(tokenizer, runtime)

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, runtime: RuntimeConfig = DEFAULT_RUNTIME, **kwargs: Any
    ) -> Self:
        """Opens a checkpoint. Other arguments are those of transformers' `from_pretrained`."""
        hub = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
        checkpoint.check_reward_model(name, **hub)
        kwargs = {"dtype": _dtype(runtime), "use_safetensors": True} | kwargs
        with checkpoint.loading(name):
            model, report = super().from_pretrained(name, output_loading_info=True, **kwargs)
            tokenizer = AutoTokenizer.from_pretrained(
                name, config=model.config.backbone, trust_remote_code=False, **hub
            )
        if report["missing_keys"]:
            raise UserError(f"{name} is damaged: it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
        model.calibration = checkpoint.read_calibration(name, **hub)
        return model._ready(tokenizer, runtime, move="device_map" not in kwargs)

    def _ready(self, tokenizer: Any, runtime: RuntimeConfig, move: bool = True) -> Self:
        self.tokenizer = tokenizer
        self.batch_tokens = runtime.batch_tokens
        forward.choose_attention(self.backbone, self.config.pooling, self.config.max_len)
        return (self.to(_device(runtime)) if move else self).eval()

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False, **kwargs: Any) -> None:
        """Writes the whole checkpoint, or after an error nothing."""
        checkpoint.check_output(Path(folder), overwrite)
        with checkpoint.staged(Path(folder)) as staging:
            super().save_pretrained(staging, **kwargs)
            self.tokenizer.save_pretrained(staging)
            self.calibration.save(staging / checkpoint.CALIBRATION_FILE)

    @cached_property
    def render(self) -> Renderer:
        return Renderer(self.tokenizer, self.config.max_len)

    @property
    def token_budget(self) -> int:
        return self.batch_tokens or (1024 if self.device.type == "cpu" else 16384)

    def standardize(self, states: Tensor) -> Tensor:
        return (states - self.feature_shift) / self.feature_scale

    def forward(self, sequences: Sequence[Tokens], margin: Tensor, index: Tensor) -> Tensor:
        """The training loss of some pairs, from one pass. `sequences` alternates chosen and rejected."""
        states = self.standardize(forward.pooled_states(self.backbone, sequences, self.config.pooling))
        lengths = torch.tensor([len(ids) for ids in sequences], device=states.device).view(-1, 2)
        with torch.autocast(states.device.type, enabled=False):
            return self.head.objective(states.unflatten(0, (-1, 2)), margin, lengths, index)

    @torch.no_grad()
    def embed(self, sequences: Sequence[Tokens], progress: Callable[[int], object] = int) -> Tensor:
        """[n, width] The backbone's pooled states, computed in batches."""
        states = torch.empty(len(sequences), len(self.feature_shift), device=self.feature_shift.device)
        for batch in forward.batches(self.backbone, sequences, self.token_budget):
            states[batch] = forward.pooled_states(self.backbone, [sequences[i] for i in batch], self.config.pooling)
            progress(len(batch))
        return states

    @torch.no_grad()
    def predict(self, states: Tensor) -> Prediction:
        prediction = self.head(self.standardize(states.to(self.feature_shift.device)))
        std = None if prediction.std is None else prediction.std.cpu()
        return Prediction(prediction.mean.cpu(), prediction.features.cpu(), std)

    def score(self, prompts: Sequence[Any], responses: Sequence[str] | None = None) -> list[Score]:
        """Scores each response to its prompt, which is text or a list of messages.

        Without `responses`, each item is a whole conversation: a `Sample`, or messages that end with the response.
        A response too long for one pass is read in windows, and gets the reward of its worst.
        """
        samples = as_samples(prompts, responses)
        rendered = self.render(samples)
        prediction = self.predict(self.embed([window for item in rendered for window in item.windows]))
        stds = [None] * len(prediction.mean) if prediction.std is None else prediction.std.tolist()
        finite = prediction.mean.isfinite() & prediction.features.isfinite().all(-1)
        finite = (finite if prediction.std is None else finite & prediction.std.isfinite()).tolist()
        raw, means = prediction.mean.tolist(), self.calibration.standardize(prediction.mean).tolist()
        features = prediction.features.numpy()

        scores = []
        for sample, item, end in zip(
            samples, rendered, accumulate(len(item.windows) for item in rendered), strict=True
        ):
            first = end - len(item.windows)
            if not all(finite[first:end]):
                raise ScoreError(f"the model gives NaN or infinity for {sample}")
            # The uncertainty is the first window's, so that more text can never raise r − λ·u.
            mean, raw_mean = min(means[first:end]), min(raw[first:end])
            scores.append(Score(mean, raw_mean, stds[first], features[first], item.prompt_cut, item.response_cut))
        return scores


def as_samples(prompts: Sequence[Any], responses: Sequence[str] | None) -> list[Sample]:
    if isinstance(prompts, str) or isinstance(responses, str):
        raise UserError("pass lists of prompts and responses, even for one sample")
    if responses is None:
        return [item if isinstance(item, Sample) else Sample.from_messages(read_messages(item)) for item in prompts]
    if len(prompts) != len(responses):
        raise UserError(f"there are {len(prompts)} prompts and {len(responses)} responses")
    return list(map(make_sample, prompts, responses))


def as_prediction(scores: Sequence[Score]) -> Prediction:
    """The raw values of some scores as tensors."""
    std = None if scores[0].raw_std is None else torch.tensor([score.raw_std for score in scores])
    features = torch.from_numpy(np.stack([score.features for score in scores]))
    return Prediction(torch.tensor([score.raw_mean for score in scores]), features, std)


def _device(runtime: RuntimeConfig) -> torch.device:
    if runtime.device == "auto":
        return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=runtime.device).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {runtime.device}: {error}") from None


def _dtype(runtime: RuntimeConfig) -> torch.dtype:
    auto = torch.float32 if _device(runtime).type == "cpu" else torch.bfloat16
    return {"auto": auto, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[runtime.dtype]


AutoConfig.register(RewardModelConfig.model_type, RewardModelConfig)
AutoModel.register(RewardModelConfig, RewardModel)
