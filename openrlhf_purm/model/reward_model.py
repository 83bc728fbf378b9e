"""The reward model: a backbone, a method's head, a tokenizer and a calibration."""

import copy
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedModel
from transformers.utils import cached_file

from openrlhf_purm.chunks import by_halves, chunks
from openrlhf_purm.data.chat_templates import choose_template, end_at_last_token
from openrlhf_purm.data.rendering import Rendered, Renderer, Tokens
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import as_samples
from openrlhf_purm.disk import staged
from openrlhf_purm.errors import ScoreError, require
from openrlhf_purm.folders import CALIBRATION_FILE, CORRECTION_FILE, claim_model
from openrlhf_purm.methods import build_method, find_method, resolve_options
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model import card, checkpoint, forward, importing, prefix_cache, self_check
from openrlhf_purm.model.attention import send
from openrlhf_purm.model.backbone import empty_backbone, length_limit, load_pretrained, state_width, text_model
from openrlhf_purm.model.checkpoint import RewardModelConfig
from openrlhf_purm.model.config import SHARDED, STREAMED, RuntimeConfig
from openrlhf_purm.model.correction import Correction
from openrlhf_purm.model.formats import Format, check_reward_model
from openrlhf_purm.model.forward import Pass
from openrlhf_purm.model.fused_norms import fuse_norms
from openrlhf_purm.model.packable import pack_if_exact
from openrlhf_purm.model.runtime import device_of, dtype_of
from openrlhf_purm.model.score import Score
from openrlhf_purm.model.sharding import shard, stream
from openrlhf_purm.model.tokenizer import load_tokenizer
from openrlhf_purm.onednn import fast_linears
from openrlhf_purm.uncertainty.calibration import Calibration

log = logging.getLogger(__name__)

DEFAULT_RUNTIME = RuntimeConfig()
SCORED_AT_ONCE = 512
_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


class RewardModel(PreTrainedModel):
    config_class = RewardModelConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _keep_in_fp32_modules_strict = ("head", "feature_shift", "feature_scale")

    tokenizer: Any
    feature_shift: Tensor
    feature_scale: Tensor
    calibration: Calibration | None = None
    """None until the model has been calibrated. Until then its `mean` is raw."""
    correction: Correction | None = None
    """The change that `purm repair`, a judge or an audit's fix has made to the head's reward."""
    trained = False
    """Whether any of the head came from a checkpoint."""
    batch_tokens: int | None = None

    def __init__(self, config: RewardModelConfig, backbone: Any = None) -> None:
        super().__init__(config)
        self.facts: dict[str, Any] = {}
        """The origin and the accuracy that its model card records."""
        self.head = build_method(config.method, config.width, config.options).float()
        # A frozen backbone's states are standardised, since it cannot learn to suit the head.
        self.register_buffer("feature_shift", torch.zeros(config.width * self.head.backbones, dtype=torch.float32))
        self.register_buffer("feature_scale", torch.ones_like(self.feature_shift))
        self.backbone = backbone or empty_backbone(config.backbone, config.pooling)
        self.backbone.config.use_cache = False
        self.post_init()
        self.peers = torch.nn.ModuleList(copy.deepcopy(self.backbone) for _ in range(self.head.backbones - 1))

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
        max_len: int | None = None,
        chat_template: str | None = None,
        runtime: RuntimeConfig = DEFAULT_RUNTIME,
    ) -> Self:
        """Puts a new, untrained head on a pretrained decoder or encoder."""
        options = resolve_options(method, options or {})
        backbone = load_pretrained(name, dtype_of(runtime), runtime.trust_remote_code)
        tokenizer = load_tokenizer(name, runtime.trust_remote_code)
        choose_template(tokenizer, chat_template)
        end_at_last_token(tokenizer)
        pooling, backbone = pooling or forward.default_pooling(backbone.config), text_model(backbone)
        max_len = length_limit(backbone, tokenizer, max_len or 2048)
        config = RewardModelConfig(backbone.config, method, options, pooling, state_width(backbone), max_len)
        return cls(config, backbone)._ready(name, tokenizer, runtime)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        runtime: RuntimeConfig = DEFAULT_RUNTIME,
        max_len: int | None = None,
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Opens a checkpoint of ours, or another tool's reward model. Other arguments go to transformers."""
        name, hub = str(name), {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
        kind, stock_reward = check_reward_model(name, **hub), None
        if kind == Format.OURS:
            model, tokenizer = cls._open(name, hub, {"dtype": dtype_of(runtime), "use_safetensors": True} | kwargs)
            choose_template(tokenizer, chat_template)
        else:
            require(not kwargs, f"{', '.join(kwargs)} cannot be given for {name}, which is {kind}")
            log.info(f"reading {name} as {kind}")
            found = importing.import_model(name, kind, runtime, chat_template)
            options = resolve_options(found.method, found.options)
            config = RewardModelConfig(found.backbone.config, found.method, options, found.pooling, found.width, 8192)
            model, tokenizer, stock_reward = cls(config, found.backbone), found.tokenizer, found.stock_reward
            model.head.load_state_dict(found.head)
            model.feature_shift.copy_(found.feature_shift)
            model.facts = {"base": card.public_name(name)}
        model.trained = True
        model.config.max_len = length_limit(model.backbone, tokenizer, max_len or model.config.max_len)
        return model._ready(name, tokenizer, runtime, stock_reward, move="device_map" not in kwargs)

    @classmethod
    def _open(cls, name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> tuple[Self, Any]:
        checkpoint.check_files(name, **hub)
        with checkpoint.loading(name):
            model, report = super().from_pretrained(name, output_loading_info=True, **kwargs)
            tokenizer = load_tokenizer(name, trust_remote_code=False, config=model.config.backbone, **hub)
            if model.config.corrected:
                model.correction = Correction.load(cached_file(name, CORRECTION_FILE, **hub))
        require(
            not report["missing_keys"], f"{name} is damaged: it lacks {', '.join(sorted(report['missing_keys'])[:3])}"
        )
        model.calibration = checkpoint.read_calibration(name, **hub)
        model.facts = card.read(name, **hub)
        return model, tokenizer

    def with_method(self, method: str, options: Mapping[str, Any]) -> Self:
        """Returns a model with another method on the same backbone. It keeps the head's weights where they fit."""
        config = copy.copy(self.config)
        earlier = config.options if find_method(method) is find_method(config.method) else {}
        config.method, config.options = method, resolve_options(method, {**earlier, **options})
        model = type(self)(config, self.backbone)
        fits = model.state_dict()
        kept = {
            key: value
            for key, value in self.state_dict().items()
            if not key.startswith("backbone.") and key in fits and value.shape == fits[key].shape
        }
        model.load_state_dict(kept, strict=False)
        model.trained = self.trained and any(key.startswith("head.") for key in kept)
        if self.trained and (lost := [key for key in self.head.state_dict() if f"head.{key}" not in kept]):
            log.info(f"a {method} head has no place for the {self.config.method} head's {', '.join(lost[:3])}")
        model.tokenizer, model.batch_tokens = self.tokenizer, self.batch_tokens
        model._move_head(self.feature_shift.device)
        return model.eval()

    def corrected(self, correction: Correction, **counts: int) -> Self:
        """Returns a corrected model that shares these weights. `counts` tell its card how much data corrected it."""
        model = copy.copy(self)
        model.correction = correction.after(self.correction)
        # The accuracy that was measured before the correction no longer holds.
        model.facts = {name: value for name, value in self.facts.items() if name not in ("held_out", "accuracy")}
        model.facts |= {name: self.facts.get(name, 0) + count for name, count in counts.items()}
        return model

    def _ready(
        self, name: str, tokenizer: Any, runtime: RuntimeConfig, stock_reward: Any = None, move: bool = True
    ) -> Self:
        """Places the model, switches it to our forward pass, and checks that this changed no state."""
        self.tokenizer = tokenizer
        self.batch_tokens = runtime.batch_tokens
        if move:
            self._place(runtime)
        for backbone in self.eval().backbones:
            forward.keep_soft_capping(backbone)
        with self_check.checked(self, name, stock_reward):
            for backbone in self.backbones:
                pack_if_exact(backbone, self.config.pooling)
                prefix_cache.enable_if_exact(backbone, self.config.pooling)
                if backbone.device.type == "cuda":
                    fuse_norms(backbone)
        for backbone in self.backbones if runtime.compile else ():
            forward.compile_layers(backbone)
        return self

    def _place(self, runtime: RuntimeConfig) -> None:
        device = device_of(runtime)
        for backbone in self.backbones:
            if runtime.device == SHARDED:
                shard(backbone)
            elif runtime.device == STREAMED:
                stream(backbone, device)
            else:
                backbone.to(device)
        self._move_head(device)

    def _move_head(self, device: torch.device) -> None:
        self.head.to(device)
        self.feature_shift, self.feature_scale = self.feature_shift.to(device), self.feature_scale.to(device)

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False, **kwargs: Any) -> None:
        """Writes the checkpoint atomically: after an error, the folder is as it was."""
        require(self.calibration, "calibrate the model before saving it")
        assert self.calibration
        with claim_model(Path(folder), overwrite, "overwrite=True"), staged(Path(folder)) as staging:
            self.config.corrected, self.config.format_version = bool(self.correction), checkpoint.FORMAT_VERSION
            super().save_pretrained(staging, **kwargs)
            if self.correction:
                self.correction.save(staging / CORRECTION_FILE)
            self.tokenizer.save_pretrained(staging)
            self.calibration.save(staging / CALIBRATION_FILE)
            if card.is_free(Path(folder)):
                card.write(staging, self.config, self.facts)

    @cached_property
    def render(self) -> Renderer:
        return Renderer(self.tokenizer, self.config.max_len)

    @property
    def backbones(self) -> list[Any]:
        return [self.backbone, *self.peers]

    @property
    def token_budget(self) -> int:
        return self.batch_tokens or (1024 if self.feature_shift.device.type == "cpu" else 16384)

    def standardize(self, states: Tensor) -> Tensor:
        return (states - self.feature_shift) / self.feature_scale

    def forward(self, sequences: Sequence[Tokens], every_state: bool = False) -> Pass:
        """Runs each backbone once. The pooled states of an ensemble's backbones are concatenated."""
        passes = [forward.run(backbone, sequences, self.config.pooling, every_state) for backbone in self.backbones]
        return passes[0]._replace(pooled=torch.cat([one.pooled for one in passes], dim=1))

    @torch.no_grad()
    def embed(self, sequences: Sequence[Tokens], progress: Callable[[int], object] = int) -> Tensor:
        """Returns the backbone's [n, width] pooled states. A batch that runs out of memory is split and tried again."""
        states, order = [self.feature_shift.new_empty(0, len(self.feature_shift))], []

        def one_pass(batch: Sequence[int]) -> Tensor:
            part = [sequences[index] for index in batch]
            with fast_linears(self.backbone):
                if prefix_cache.is_worthwhile(self.backbone, part, self.token_budget):
                    return torch.cat([prefix_cache.pooled(one, part) for one in self.backbones], 1).to(states[0].device)
                return self(part).pooled.to(states[0].device)

        for batch in prefix_cache.batches(self.backbone, sequences, self.token_budget):
            for part, pooled in by_halves(one_pass, batch, catching=torch.OutOfMemoryError):
                if isinstance(pooled, Exception):
                    raise ScoreError(f"out of memory on one sample of {len(sequences[batch[part][0]]):,} tokens")
                if part.start == 0 and part.stop < len(batch):
                    log.warning(
                        f"out of memory on {len(batch)} samples, so they are split. Lower --reward.batch_tokens"
                    )
                states.append(pooled)
                progress(len(pooled))
            order += batch
        return torch.cat(states)[send(np.argsort(order), states[0].device)]

    @torch.no_grad()
    def predict(self, states: Tensor) -> Prediction:
        """Applies the head and any correction to pooled states. A correction's text features are added in `score`."""
        prediction = self.head(self.standardize(states.to(self.feature_shift.device)))
        std = None if prediction.std is None else prediction.std.cpu()
        prediction = Prediction(prediction.mean.cpu(), prediction.features.cpu(), std)
        return replace(prediction, mean=self.correction(prediction)) if self.correction else prediction

    def score(
        self, prompts: Sequence[Any], responses: Sequence[Any] | None = None, *, progress: Callable[[int], object] = int
    ) -> list[Score]:
        """Scores each response to its prompt. Both are text or lists of messages.

        Without `responses`, each item is a whole conversation: a `Sample`, messages that end with the response, or a
        dictionary with the columns that `purm score` reads, such as `messages` and `tools`.
        A response too long for one pass is read in windows, and gets the lowest of their rewards.
        """
        samples = as_samples(prompts, responses)
        order = sorted(range(len(samples)), key=lambda index: samples[index].context)  # This groups them by prompt.
        groups = list(chunks((samples[index] for index in order), SCORED_AT_ONCE))
        scores, rendered = [], self.render(groups[0]) if groups else []
        for group, following in pairwise([*groups, []]):
            states = self.embed([window for item in rendered for window in item.windows], progress)
            upcoming = self.render(following)  # A GPU is still working through the passes that `embed` queued.
            scores += self._scores(group, rendered, states)
            rendered = upcoming
        return [scores[place] for place in np.argsort(order)]

    def _scores(self, samples: list[Sample], rendered: list[Rendered], states: Tensor) -> list[Score]:
        prediction = self.predict(states)
        if self.correction:
            windows = torch.tensor([len(item.windows) for item in rendered])
            added = self.correction.for_text(samples).repeat_interleave(windows)
            prediction = replace(prediction, mean=prediction.mean + added)
        stds = [None] * len(prediction.mean) if prediction.std is None else prediction.std.tolist()
        values = [prediction.mean, prediction.features] + ([] if prediction.std is None else [prediction.std])
        finite = torch.column_stack(values).isfinite().all(1).tolist()
        raw = prediction.mean.tolist()
        means = self.calibration.standardize(prediction.mean).tolist() if self.calibration else raw
        features = prediction.features.numpy()

        scores, end = [], 0
        for sample, item in zip(samples, rendered, strict=True):
            first, end = end, end + len(item.windows)
            if not all(finite[first:end]):
                raise ScoreError(f"the model gives NaN or infinity for {sample}")
            # σ and the features come from the first window, so that more text can never lower them.
            mean, raw_mean = min(means[first:end]), min(raw[first:end])
            sizes = item.prompt_cut, item.response_cut, sum(map(len, item.windows))
            scores.append(Score(mean, raw_mean, stds[first], features[first], *sizes))
        return scores


AutoConfig.register(RewardModelConfig.model_type, RewardModelConfig)
AutoModel.register(RewardModelConfig, RewardModel)
