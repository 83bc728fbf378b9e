"""The loader's peak memory for files of more and more pairs, each read in a process of its own.

python -m benchmarks.loader_memory 100000 1000000
"""

import json
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from transformers import AutoTokenizer

from openrlhf_purm.data.chat_templates import choose_template
from openrlhf_purm.data.config import DataConfig
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.tokenized import tokenized


def measure(count: int) -> str:
    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    choose_template(tokenizer, None)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for n in range(count):
            print(
                json.dumps({"prompt": f"What follows {n}?", "chosen": f"It is {n + 1}.", "rejected": f"{n - 1}"}),
                file=file,
            )
        file.flush()
        data = tokenized(training_pairs(DataConfig(dataset=file.name), 0), Renderer(tokenizer, 512))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return f"{len(data):,} pairs: peak {peak:,.0f} MiB"


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print(*pool.map(measure, map(int, sys.argv[1:])), sep="\n")
