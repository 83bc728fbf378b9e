"""Under ZeRO-3, keeps the model sharded from before the training until after calibration, so no GPU needs all of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.model.forward import layers
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training import launch


def partition(module: nn.Module, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """Shards the weights one at a time. Left to itself, DeepSpeed would first move the whole model to the GPU."""
    import deepspeed

    for weight in module.parameters():
        weight.data = weight.data.to(dtype)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": settings}
    deepspeed.zero.Init(module, config_dict_or_path=config, dtype=dtype)


def is_partitioned(model: nn.Module) -> bool:
    return hasattr(next(model.parameters()), "ds_id")


def embed(model: RewardModel, sequences: Sequence[Tokens], progress: Callable[[int], object]) -> Tensor:
    """`model.embed` for a sharded model. Every rank must call it, each with its own sequences.

    A layer's weights are gathered only while it runs, and gathering needs all the ranks. They may have different
    numbers of passes, so before each layer they agree whose turn it is, and a rank with no use for it only helps.
    """
    from deepspeed.runtime.zero import GatheredParameters

    stack = [layer for backbone in model.backbones for layer in layers(backbone)]
    in_layers = {id(weight) for layer in stack for weight in layer.parameters()}

    def wait_for(wanted: int) -> None:
        while (turn := min(launch.gather(wanted))) != wanted:
            with GatheredParameters(list(stack[turn].parameters())):
                pass

    def gather(index: int, *_: Any) -> None:
        wait_for(index)
        running.enter_context(GatheredParameters(list(stack[index].parameters())))

    with ExitStack() as whole_call, ExitStack() as running:
        whole_call.enter_context(GatheredParameters([one for one in model.parameters() if id(one) not in in_layers]))
        for index, layer in enumerate(stack):
            whole_call.enter_context(layer.register_forward_pre_hook(partial(gather, index), prepend=True))
            whole_call.enter_context(layer.register_forward_hook(lambda *_: running.close(), always_call=True))
        states = model.embed(sequences, progress)
        wait_for(len(stack))  # No layer has this number, so it waits until every rank has finished.
    return states
