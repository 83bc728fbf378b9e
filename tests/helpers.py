import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from openrlhf_purm.cli.main import COMMANDS
from tests.backbones import tiny_config

ROOT = Path(__file__).parent.parent
PURM = str(Path(sys.executable).with_name("purm"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-14m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ODIN = f"--plugin {ROOT / 'examples/odin.py'} --rm.method odin"

GOOD = ["great", "wonderful", "kind", "clear"]
BAD = ["awful", "rude", "broken", "wrong"]
FILLER = ["the", "answer", "seems", "to", "be", "quite", "really", "very", "and", "so"]


def save_backbone(folder, model_type, tokenizer_name, **overrides):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = tiny_config(model_type, len(tokenizer), eos_token_id=tokenizer.eos_token_id, **overrides)
    (AutoModel if "bert" in model_type else AutoModelForCausalLM).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def preference_rows(count, seed):
    """The chosen response ends in kind words, and the rejected one in unkind words."""
    rng = random.Random(seed)

    def text(words):
        return " ".join([*rng.choices(FILLER, k=rng.randint(0, 3)), *rng.choices(words, k=3)])

    return [
        {"prompt": f"Question {rng.randrange(10**4)}?", "chosen": text(GOOD), "rejected": text(BAD)}
        for _ in range(count)
    ]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def call(line):
    """Runs a `purm` command in this process, and returns its results."""
    name, *argv = shlex.split(line)
    return [str(result) for result in import_module(f"openrlhf_purm.cli.{COMMANDS[name][0]}").main(argv) or ()]


def shell(line, **kwargs):
    """Runs a `purm` command as a user would."""
    return subprocess.run([PURM, *shlex.split(line)], capture_output=True, text=True, timeout=600, **kwargs)


def train_rm(backbone, data, out, flags=""):
    call(f"train --model.model_name_or_path {backbone} --data.dataset {data} --ckpt.output_dir {out} {flags}")
    return str(out)


def means(model, prompts, responses=None):
    return [score.mean for score in model.score(prompts, responses)]


def launcher_environment():
    """Two CPU ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "DS_ACCELERATOR": "cpu",
        "LOCAL_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "LAUNCH_FLAGS": f"--num_gpus 2 --master_addr 127.0.0.1 --master_port {port}",
    }


@contextmanager
def server(flags, **environment):
    """Yields a client of `purm serve` as soon as the port is open, which is before the model has loaded."""
    command = [PURM, "serve", "--port", "0", *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            (address,) = re.findall(r"http://127\.0\.0\.1:\d+", process.stderr.readline())
            limits = httpx.Limits(max_keepalive_connections=0)  # The server may close an idle one as it is reused.
            with httpx.Client(base_url=address, timeout=120, trust_env=False, limits=limits) as client:
                client.process = process
                yield client
        finally:
            process.terminate()


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))
