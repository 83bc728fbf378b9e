"""`purm audit` on human preference data: what `--fix` mends, which flipped labels it finds, and what it costs.

python -m benchmarks.audit DATA_FOLDER > tables.md
"""

import argparse
import gzip
import json
import random
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks.commands import purm
from benchmarks.markdown import markdown
from openrlhf_purm import RewardModel
from openrlhf_purm.audit.faults import held_out_chances
from openrlhf_purm.audit.scoring import Scores
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.packing import Packing
from openrlhf_purm.process import keep_freed_memory

SMOL, CROSS_ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2"
SEEDS = (1, 2, 3)
CASES = [f"{model}/{data}" for model in ("smol", "cross") for data in ("hh-helpful", "arguments")]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/audit"), help="the models, and the backbones' states")
parser.add_argument("--parts", nargs="+", default=[*CASES, "flips", "cost"], choices=[*CASES, "flips", "cost"])
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
FILES = f"--json --html {args.out}/audit.html --faults {args.out}/faults.jsonl"


@contextmanager
def remembering(case: str):
    """The seeds share a backbone, and the edits, so each sequence goes through it once."""
    file, embed = args.out / f"{case.replace('/', '-')}.pt", RewardModel.embed
    known = torch.load(file) if file.exists() else {}

    def cached(model, sequences, progress=int):
        keys = [hash(tuple(ids)) for ids in sequences]
        if new := {key: ids for key, ids in zip(keys, sequences, strict=True) if key not in known}:
            known.update(zip(new, embed(model, list(new.values())), strict=True))
        return torch.stack([known[key] for key in keys]) if keys else embed(model, [])

    try:
        with patch.object(RewardModel, "embed", cached):
            yield
    finally:
        torch.save(known, file)


def pairs_of(data: str, split: str) -> Path:
    return args.data / f"pairs/{data}.{split}.jsonl.gz"


def trained(pairs: Path, seed: int) -> Path:
    if not (out := args.out / f"{pairs.name}-{seed}").joinpath("config.json").exists():
        flags = f"--rm.freeze_backbone --ds.param_dtype bf16 --train.seed {seed}"
        purm(f"train --model.model_name_or_path {SMOL} --data.dataset {pairs} --ckpt.output_dir {out} {flags}")
    return out


def fixing(case: str) -> str:
    kind, data = case.split("/")
    train, test, out = pairs_of(data, "train"), pairs_of(data, "test"), args.out / f"fixed-{kind}-{data}"
    flags, runs = f"{FILES} --reward.dtype {'bf16' if kind == 'smol' else 'fp32'}", []
    with remembering(case):
        for model in [trained(train, seed) for seed in SEEDS] if kind == "smol" else [CROSS_ENCODER]:
            kept_out = purm(f"audit {model} {train} --test {test} --fix --out {out} --overwrite {flags}")
            before, after = (purm(f"audit {one} {test} --wordings fixed {flags}") for one in (model, out))
            runs.append([before, after, kept_out, kept_out["fixed"]])
    columns = list(zip(*runs, strict=True))

    def cell(values: list[float], digits: int = 0) -> str:
        mean, low, high = (f"{100 * summary(values):.{digits}f}" for summary in (fmean, min, max))
        return mean if low == high else f"{mean} ({low} to {high})"

    rows = [
        [name, *(cell([run["probes"][name]["wins"] for run in column]) for column in columns)]
        for name in sorted(runs[0][0]["probes"])
    ]
    rows.append(["Test accuracy", *(cell([run["accuracy"] for run in column], 1) for column in columns[:2]), "", ""])
    return markdown(case, ["Wins, in percent", "Before", "After", "Kept out: before", "Kept out: after"], rows)


def flips() -> str:
    rows, clean = [], list(map(json.loads, gzip.decompress(pairs_of("arguments", "train").read_bytes()).splitlines()))
    for seed in SEEDS:
        flipped, file = set(random.Random(seed).sample(range(len(clean)), len(clean) // 5)), args.out / "flipped.jsonl"
        swapped = ({"chosen": row["rejected"], "rejected": row["chosen"]} for row in clean)
        lines = (
            row | other if n in flipped else row for n, (row, other) in enumerate(zip(clean, swapped, strict=True))
        )
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        pairs = list(read_pairs(str(file), Columns(), "train"))
        assert len(pairs) == len(clean)
        with remembering("smol/arguments"):
            model = RewardModel.from_pretrained(trained(file, seed), runtime=RuntimeConfig(dtype="bf16"))
            scores = Scores.of(model, pairs, ())
        own = model.head.log_prob(*(scores.prediction[side] for side in scores.rows_of(pairs).T))
        suspects = (set(one.argsort()[: len(flipped)].tolist()) for one in (held_out_chances(pairs, scores), own))
        rows.append([seed, *(f"{len(found & flipped) / len(flipped):.1%}" for found in suspects)])
    return markdown("The flips among the most suspect fifth", ["Seed", "The audit", "The model's own loss"], rows)


def cost() -> str:
    """Against the speed at which the same model scores the same file's pairs. Loading is left out of both."""
    test, embed, sequences = pairs_of("hh-helpful", "test"), RewardModel.embed, []
    model = RewardModel.from_pretrained(
        trained(pairs_of("hh-helpful", "train"), 1), runtime=RuntimeConfig(dtype="bf16")
    )
    samples = [side for pair in read_pairs(str(test), Columns(), "test") for side in (pair.chosen, pair.rejected)]

    def counting(model, given, progress=int):
        sequences.extend(given)
        return embed(model, given, progress)

    rows = []
    for name, work in {
        "Scoring": lambda: model.score(samples),
        "The audit": lambda: purm(f"audit RM {test} {FILES}"),
    }.items():
        with (
            patch.object(RewardModel, "embed", counting),
            patch.object(RewardModel, "from_pretrained", return_value=model),
        ):
            start = time.process_time()
            work()
            seconds = time.process_time() - start
        tokens = Packing.of(sequences, torch.device("cpu")).input_ids.numel()
        rows.append([name, len(sequences), tokens, f"{seconds:.0f}", 1000 * seconds / tokens])
        sequences.clear()
    return markdown(
        "The cost", ["Work", "Samples", "Distinct tokens", "Processor seconds", "Milliseconds a token"], rows
    )


keep_freed_memory()
for part in args.parts:
    print(fixing(part) if part in CASES else {"flips": flips, "cost": cost}[part](), flush=True)
