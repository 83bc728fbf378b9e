"""Training under the deepspeed or torchrun launcher."""

import os
from typing import Any

import torch

from openrlhf_purm.training.config import EngineConfig


def launched() -> bool:
    return "LOCAL_RANK" in os.environ


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if launched() else 0


def ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if launched() else 1


def is_main_rank() -> bool:
    return rank() == 0


def join() -> None:
    """Joins the launcher's other ranks."""
    if not launched():
        return
    import deepspeed

    # On a CPU, DeepSpeed would need a C++ compiler for an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed(verbose=False)


def count_ranks(state: Any) -> None:
    """accelerate takes DeepSpeed's CPU ranks for one process each, and would give them all the same data."""
    if launched():
        state.num_processes, state.process_index = ranks(), rank()
        state.local_process_index = int(os.environ["LOCAL_RANK"])


def gather(value: Any) -> list[Any]:
    """Each rank's value, in order."""
    if ranks() == 1:
        return [value]
    values = [None] * ranks()
    torch.distributed.all_gather_object(values, value)
    return values


def barrier() -> None:
    gather(None)


def deepspeed_config(engine: EngineConfig) -> dict[str, Any]:
    """The Trainer fills in each `auto` from its own arguments."""
    return {
        "zero_optimization": {
            "stage": engine.zero_stage,
            "offload_optimizer": {"device": "cpu" if engine.adam_offload else "none"},
            "overlap_comm": engine.overlap_comm,
            "zero_hpz_partition_size": engine.zpg,
            # DeepSpeed otherwise waits only for the last of several gathers, and gloo finishes them in any order.
            "stage3_allgather_sequential": not torch.cuda.is_available(),
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "zero_force_ds_cpu_optimizer": False,
        "data_types": {"grad_accum_dtype": engine.grad_accum_dtype},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }
