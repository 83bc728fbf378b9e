"""Two ways to run a backbone that is too big for one GPU."""

from functools import partial
from typing import Any

import torch

from openrlhf_purm.errors import require
from openrlhf_purm.model.forward import layers


def shard(backbone: Any) -> None:
    """Spreads the layers over all the GPUs, with accelerate. Does nothing on a machine with no GPU."""
    if not torch.cuda.is_available():
        return
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    whole = list(backbone._no_split_modules or ())
    memory = get_balanced_memory(backbone, no_split_module_classes=whole)
    places = infer_auto_device_map(backbone, memory, no_split_module_classes=whole)
    require(
        not {"cpu", "disk"} & set(places.values()),
        f"the model does not fit on {torch.cuda.device_count()} GPUs. Give it more, or use a smaller model",
    )
    dispatch_model(backbone, places)


def stream(backbone: Any, device: torch.device) -> None:
    """Moves all but the layers' weights to `device`. Those are copied there only while their layer runs.

    accelerate's `cpu_offload` would take the weights out of the model, where PEFT and DeepSpeed need to find them.
    """
    left = {id(weight) for weight in layers(backbone).parameters()}
    for tensor in (*backbone.parameters(), *backbone.buffers()):
        if id(tensor) not in left:
            tensor.data = tensor.data.to(device)
    for layer in layers(backbone):
        layer.register_forward_pre_hook(partial(_fetch, device))
        layer.register_forward_hook(_release, always_call=True)


def _fetch(device: torch.device, layer: Any, _: Any) -> None:
    layer.fetched = [(weight, weight.data) for weight in layer.parameters() if weight.device.type != device.type]
    for weight, original in layer.fetched:
        weight.data = original.to(device)


def _release(layer: Any, *_: Any) -> None:
    """Puts the originals back. They may be mapped from the model's file, and so shared by all the ranks of a node."""
    for weight, original in vars(layer).pop("fetched", ()):
        weight.data = original
