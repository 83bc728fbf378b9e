"""OpenRLHF's policy and reference actors, extended to send LoRA weights to vLLM and to save the best policy."""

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
from torch.utils._pytree import tree_map_only

from openrlhf_purm.chunks import chunks
from openrlhf_purm.disk import staged
from openrlhf_purm.onednn import fast_linears

LAYERS_AT_ONCE = 16


# Ray does not allow subclassing an actor, so these subclass the plain class that it wraps.
class PolicyActor(PolicyModelActor.__ray_actor_class__):  # type: ignore[name-defined]
    def fit(self, kl_ctl: float = 0) -> dict[str, float]:
        # Gradient checkpointing would recompute the forward pass outside `fast_linears`, so do not combine them.
        recomputes = self.strategy.args.actor.gradient_checkpointing_enable
        with nullcontext() if recomputes else fast_linears(self.actor.model.module):
            return super().fit(kl_ctl)

    def execute_batch(self, *args: Any, **kwargs: Any) -> list[Any]:
        with fast_linears(self.actor.model.module):
            return super().execute_batch(*args, **kwargs)

    def broadcast_to_vllm(self) -> None:
        """Sends the weights to the engines. For LoRA, `named_parameters` is patched to give the merged weights."""
        if not self.strategy.args.ds.lora.rank:
            return super().broadcast_to_vllm()
        model = self.actor.model.module
        for weights in chunks(merged_weights(model), LAYERS_AT_ONCE):
            with patch.object(model, "named_parameters", return_value=weights):
                super().broadcast_to_vllm()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Copies the penalty's tensors first. Ray delivers them in one buffer, where an empty tensor has the same
        address as the next one, and torch refuses to save two data types at one address."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        super().save_checkpoint(*args, **kwargs)

    def save_model(self) -> None:
        """Saves the final policy atomically. OpenRLHF would overwrite an earlier final policy in place."""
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
    """Yields W + BA for each LoRA layer, under the base model's name for it. The other weights never change."""
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            with torch.no_grad(), deepspeed.zero.GatheredParameters(list(layer.parameters())):
                weight = layer.get_base_layer().weight
                merged = (weight.float() + layer.get_delta_weight("default").float()).to(weight.dtype)
            merged.ds_shape = merged.shape  # Under ZeRO-3, OpenRLHF reads this instead.
            # For a multimodal policy, OpenRLHF sends only the weights that require gradients.
            yield f"{name}.weight", merged.requires_grad_()
