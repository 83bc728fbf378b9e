"""Training under the deepspeed or torchrun launcher."""

import os
from typing import Any

from openrlhf_purm.training.config import EngineConfig


def launched() -> bool:
    return "LOCAL_RANK" in os.environ


def is_main_rank() -> bool:
    return not launched() or int(os.environ.get("RANK", 0)) == 0


def deepspeed_config(engine: EngineConfig) -> dict[str, Any]:
    """The Trainer fills in each `auto` from its own arguments."""
    return {
        "zero_optimization": {
            "stage": engine.zero_stage,
            "offload_optimizer": {"device": "cpu" if engine.adam_offload else "none"},
            "overlap_comm": engine.overlap_comm,
            "zero_hpz_partition_size": engine.zpg,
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
