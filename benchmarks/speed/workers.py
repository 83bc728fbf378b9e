"""One contender. For each line on stdin it does a round of work, and answers with its time, memory and scores."""

import json
import os
import resource
import runpy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch


@dataclass(frozen=True)
class Job:
    folder: str
    dtype: str
    """fp32 or bf16."""
    lora: int = 0
    """The rank, when training."""

    @property
    def ours(self) -> str:
        return f"{self.folder}/ours"

    @property
    def classifier(self) -> str:
        return f"{self.folder}/classifier"

    @property
    def offset(self) -> float:
        """What the classifier's output has over our standardised reward."""
        return json.loads(Path(self.classifier, "config.json").read_bytes())["mean"]

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == "fp32" else torch.bfloat16


CUDA = torch.cuda.is_available()


class Rounds:
    def __init__(self) -> None:
        self.replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Whatever a library prints goes to the log.

    def begin(self) -> Any:
        message = json.loads(sys.stdin.readline())
        self.start = time.perf_counter()
        return message

    def end(self, scores: list[float]) -> None:
        if CUDA:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.start
        peak = torch.cuda.max_memory_allocated() if CUDA else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.cuda.empty_cache()  # The next contender needs the room.
        print(json.dumps({"seconds": seconds, "memory": peak / 2**30, "scores": scores}), file=self.replies, flush=True)

    def forever(self, work: Callable[[Any], list[float]]) -> None:
        while True:
            self.end(work(self.begin()))


def run_stock(module: str, flags: str) -> None:
    """One of OpenRLHF's commands. They offer only 16-bit types, so the check of a flag's choices is lifted."""
    from openrlhf_purm.ppo.cluster import Cluster

    if not Cluster.prepare(None).cuda:
        flags += " --ds.attn_implementation sdpa"
    with patch.object(sys, "argv", [module, *flags.split()]), patch("argparse.ArgumentParser._check_value"):
        runpy.run_module(f"openrlhf.cli.{module}", run_name="__main__")


if __name__ == "__main__":
    from openrlhf_purm.process import keep_freed_memory

    keep_freed_memory()  # Our commands set this for themselves, so the peers get it too.
    entry = json.loads(sys.argv[1])
    # cuDNN's attention builds a plan for each new length, which would slow the peers down. They get FlashAttention.
    torch.backends.cuda.enable_cudnn_sdp(not entry["peer"])
    module, function = entry["function"].split(".")
    getattr(import_module(f"benchmarks.speed.{module}"), function)(Rounds(), Job(**entry["job"]), **entry["settings"])
