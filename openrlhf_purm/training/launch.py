"""Training under the deepspeed or torchrun launcher."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from openrlhf_purm.training.config import EngineConfig

_MEETING = "PURM_RENDEZVOUS"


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
    meeting = (
        {"init_method": os.environ[_MEETING], "rank": rank(), "world_size": ranks()} if _MEETING in os.environ else {}
    )
    deepspeed.init_distributed(verbose=False, **meeting)


def start_ranks(count: int, argv: list[str]) -> int:
    """Runs `purm train` in a process for each GPU of this machine, and returns the first failure's exit status, or 0.

    The ranks find each other through a file and communicate over loopback, so no port is open to the network.
    """
    command = [sys.executable, "-m", "openrlhf_purm.cli.train_rm", *argv]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        shared = {_MEETING: Path(folder, "meeting").as_uri(), "WORLD_SIZE": str(count), "LOCAL_SIZE": str(count)}
        shared |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "0",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        running = []
        for number in map(str, range(count)):
            environment = os.environ | shared | {"RANK": number, "LOCAL_RANK": number}
            running.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(running[-1].kill)
        while None in (statuses := [process.poll() for process in running]) and not any(statuses):
            time.sleep(0.2)
    return next(filter(None, statuses), 0)


def count_ranks(state: Any) -> None:
    """Tells accelerate the ranks. On a CPU it sees each as a lone process, and would give them all the same data."""
    if launched():
        state.num_processes, state.process_index = ranks(), rank()
        state.local_process_index = int(os.environ["LOCAL_RANK"])


def _together() -> bool:
    return ranks() > 1 and torch.distributed.is_initialized()


def own_share(items: list[Any]) -> list[Any]:
    """This rank's part of a list that every rank has. The parts lie in the order of the ranks."""
    return items[len(items) * rank() // ranks() : len(items) * (rank() + 1) // ranks()] if _together() else items


def gather(value: Any) -> list[Any]:
    """Each rank's value, in order."""
    if not _together():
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
            "stage": 2 if engine.zero_stage is None else engine.zero_stage,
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
