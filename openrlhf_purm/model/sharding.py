"""Spreads a backbone that is too big for one GPU over several, layer by layer, with accelerate."""

from typing import Any

import torch

from openrlhf_purm.errors import require


def shard(backbone: Any) -> None:
    """Does nothing on a machine with no GPU."""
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
