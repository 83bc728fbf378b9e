"""python -m benchmarks.speed hh-helpful.test.jsonl.gz hh-harmless.test.jsonl.gz

Without files the texts are random words, and a --model that benchmarks/shapes.py names has random weights.
Neither needs a network.
"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.markdown import print_table
from benchmarks.speed.contest import HEADER
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.models import matmul_limit, write_models
from benchmarks.speed.race import Race
from benchmarks.speed.workers import CUDA
from openrlhf_purm.logs import NO_TELEMETRY
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.process import keep_freed_memory

PARTS = ("serve", "file", "calls", "shell", "train", "lora", "ppo")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("files", nargs="*", type=Path, help="preference pairs")
parser.add_argument("--model", default="llama-1b" if CUDA else "HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16" if CUDA else "fp32")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument(
    "--size", type=int, default=32 if CUDA else 4, help="prompts in a burst; training takes twice as many pairs"
)
parser.add_argument("--file-pairs", type=int, default=1024 if CUDA else 16)
parser.add_argument("--responses", type=int, default=8, help="to each prompt of a burst")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument(
    "--budgets", nargs="+", type=int, default=[4096, 16384] if CUDA else [1, 1024], help="for the peers"
)
parser.add_argument("--micro-batches", nargs="+", type=int, default=[4, 16] if CUDA else [1], help="pairs, likewise")
parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
parser.add_argument("--compile", action="store_true", help="also score a file with torch.compile, on both sides")
parser.add_argument("--alone", action="store_true", help="leave the peers out")
args = parser.parse_args()

keep_freed_memory()
os.environ.update(NO_TELEMETRY, VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_PLUGINS="")
stock = all(map(find_spec, ["fastapi", "ray", "deepspeed", *["openrlhf", "vllm", "flash_attn"] * CUDA]))
if stock:
    from openrlhf_purm.ppo.cluster import Cluster

    before = dict(os.environ)
    Cluster.prepare(None)  # For OpenRLHF's client. The contenders do not get the settings of PPO's actors.
    os.environ.clear()
    os.environ.update(before)

with TemporaryDirectory(prefix="purm-speed-") as folder:
    samples = Inputs(args.files).pairs(200)
    model = write_models(args.model, RuntimeConfig(dtype=args.dtype), samples, Path(folder))
    render, title = model.render, f"{args.model} in {args.dtype}"
    if not getattr(model.backbone.config, "num_experts", None):  # Experts are not linear layers, and would be missed.
        title += f": its matmuls allow {matmul_limit(model):,.0f} tokens/s"
    del model
    torch.cuda.empty_cache()
    job = {"folder": folder, "dtype": args.dtype}
    names = ("size", "file_pairs", "responses", "rounds", "budgets", "micro_batches", "vllm", "compile", "alone")
    race = Race(Inputs(args.files), render, job, stock=stock, **{name: getattr(args, name) for name in names})
    print_table(title, HEADER, (row for part in args.parts for row in getattr(race, part)()))
