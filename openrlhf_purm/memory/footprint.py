# ruff: noqa: B019 (a Footprint is only a name, so a cache of its methods keeps nothing large alive)
"""A model's size, and its activations for each token, found by running its real code on tensors that hold no data."""

import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel

from openrlhf_purm.errors import first_line
from openrlhf_purm.model import forward
from openrlhf_purm.model.checkpoint import RewardModelConfig, read_config
from openrlhf_purm.model.last_layer import skip_unread
from openrlhf_purm.model.packable import only_attends
from openrlhf_purm.model.packing import ATTENTION

_PROMPT, _RESPONSE, _PAIRS = 256, 128, 32
_TOKENS = _PAIRS * (_PROMPT + 2 * _RESPONSE)


class Unplannable(Exception):
    """The model's code cannot run on the meta device, so its memory cannot be estimated."""


@dataclass(frozen=True)
class Footprint:
    name: str
    dtype: torch.dtype = torch.bfloat16

    @property
    @cache
    def config(self) -> Any:
        """The config of the text model. For an adapter, it is that of the base model."""
        name = read_config(self.name).get("base_model_name_or_path") or self.name
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (ValueError, OSError) as error:
            raise Unplannable(f"{name}: {first_line(error)}") from None
        return (config.backbone if isinstance(config, RewardModelConfig) else config).get_text_config()

    @property
    @cache
    def parameters(self) -> int:
        """The number of parameters, without a language model's output layer."""
        return self._empty().num_parameters()

    @property
    def output_layer(self) -> int:
        """The number of parameters in the output layer, or 0 if it is tied to the embedding."""
        return (
            0
            if getattr(self.config, "tie_word_embeddings", False)
            else self.config.vocab_size * self.config.hidden_size
        )

    @property
    @cache
    def largest_weight(self) -> int:
        return max(weight.numel() for weight in self._empty().parameters())

    @property
    def cache_per_token(self) -> int:
        """The bytes that one token takes in a rollout engine's KV cache."""
        config = self.config
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return 2 * config.num_hidden_layers * heads * size * self.dtype.itemsize

    @cache
    def trained(self, lora_rank: int) -> int:
        """How many parameters are trained."""
        return self._empty(lora_rank).num_parameters(only_trainable=True) if lora_rank else self.parameters

    @cache
    def per_token(self, training: bool = False, recompute: bool = False, lora_rank: int = 0) -> float:
        """The peak bytes of activations in one pass, for each of its distinct tokens."""
        backbone = self._empty(lora_rank).train(training)
        if recompute:
            backbone.gradient_checkpointing_enable({"use_reentrant": False})
        for weight in backbone.parameters():
            weight.grad = torch.empty_like(weight) if weight.requires_grad else None
        try:
            with torch.set_grad_enabled(training), _Peak() as memory:
                states = _run(backbone)
                if training:
                    states.sum().backward()
        except Exception as error:  # Code that looks at a tensor's values fails in its own way.
            raise Unplannable(f"{self.name}: {first_line(error)}") from None
        return memory.peak / _TOKENS

    def _empty(self, lora_rank: int = 0) -> Any:
        try:
            with torch.device("meta"):
                backbone = AutoModel.from_config(self.config, dtype=self.dtype, trust_remote_code=False)
                if lora_rank:
                    import peft

                    peft.get_peft_model(backbone, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
        except ValueError as error:
            raise Unplannable(f"{self.name}: {first_line(error)}") from None
        backbone.config.use_cache = False
        return backbone


def _run(backbone: Any) -> torch.Tensor:
    if not (forward.default_pooling(backbone.config) == "last" and only_attends(backbone)):
        return backbone(torch.zeros(_TOKENS // _RESPONSE, _RESPONSE, dtype=torch.long, device="meta")).last_hidden_state
    backbone.set_attn_implementation(ATTENTION)
    skip_unread(forward.layers(backbone)[-1])
    pairs = [[pair] * _PROMPT + [side] * _RESPONSE for pair in range(_PAIRS) for side in (0, 1)]
    return forward.run(backbone, pairs, "last").pooled


class _Peak(TorchDispatchMode):
    """Counts the bytes of the tensors that were made in this block and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(output).items():
            if key not in given:  # Otherwise it is a view, or was changed in place.
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return output

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    found = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {id(storage): storage for storage in found}
