"""OpenRLHF's policy and reference actors, able to send a LoRA policy to the engines and to save the best one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from openrlhf.trainer.ray.launcher import ReferenceModelActor
from openrlhf.trainer.ray.ppo_actor import PolicyModelActor
from peft.tuners.lora import LoraLayer
from torch import Tensor

from openrlhf_purm.chunks import chunks
from openrlhf_purm.disk import staged
from openrlhf_purm.onednn import fast_linears

LAYERS_AT_ONCE = 16


# Ray will not subclass an actor, only the class inside it.
class PolicyActor(PolicyModelActor.__ray_actor_class__):  # type: ignore[name-defined]
    def fit(self, kl_ctl: float = 0) -> dict[str, float]:
        recomputes = self.strategy.args.actor.gradient_checkpointing_enable  # That would happen outside this block.
        with nullcontext() if recomputes else fast_linears(self.actor.model.module):
            return super().fit(kl_ctl)

    def execute_batch(self, *args: Any, **kwargs: Any) -> list[Any]:
        with fast_linears(self.actor.model.module):
            return super().execute_batch(*args, **kwargs)

    def broadcast_to_vllm(self) -> None:
        """OpenRLHF sends whatever `named_parameters` gives, so for a LoRA policy it is shown the merged weights."""
        if not self.strategy.args.ds.lora.rank:
            return super().broadcast_to_vllm()
        model = self.actor.model.module
        for weights in chunks(merged_weights(model), LAYERS_AT_ONCE):
            with patch.object(model, "named_parameters", return_value=weights):
                super().broadcast_to_vllm()

    def save_model(self) -> None:
        """The final policy. OpenRLHF would write it over that of an earlier ending, in place."""
        output = self.strategy.args.ckpt
        with self._staged(Path(output.output_dir)) as folder, patch.object(output, "output_dir", str(folder)):
            super().save_model()

    def save_policy(self, folder: Path) -> None:
        with self._staged(folder) as staging:
            self.strategy.save_model(self.actor, self.tokenizer, str(staging))

    def _staged(self, folder: Path) -> AbstractContextManager[Path]:
        """Every rank takes part in a save, and only rank 0 writes."""
        return staged(folder) if self.strategy.is_rank_0() else nullcontext(folder)


class ReferenceActor(ReferenceModelActor.__ray_actor_class__):  # type: ignore[name-defined]
    def execute_batch(self, *args: Any, **kwargs: Any) -> list[Any]:
        with fast_linears(self.model.model.module):
            return super().execute_batch(*args, **kwargs)


def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """W + BA of each adapted layer, under the base model's name for it. No other weight ever changes."""
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            with torch.no_grad(), deepspeed.zero.GatheredParameters(list(layer.parameters())):
                weight = layer.get_base_layer().weight
                merged = (weight.float() + layer.get_delta_weight("default").float()).to(weight.dtype)
            merged.ds_shape = merged.shape  # Under ZeRO-3, OpenRLHF reads this instead.
            yield f"{name}.weight", merged.requires_grad_()  # Of a multimodal policy, it sends only what is trained.
