"""`purm best-of-n` and `purm factors` on the human labels of `arguments`.

python -m benchmarks.tools DATA_FOLDER > tables.md
"""

import argparse
from pathlib import Path

from benchmarks.commands import purm
from benchmarks.markdown import markdown
from openrlhf_purm.process import keep_freed_memory

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/tools"), help="the models")
parser.add_argument("--features", type=Path, default=Path("runs/papers/features"))
args = parser.parse_args()
TRAIN, TEST = (args.data / f"pairs/arguments.{split}.jsonl.gz" for split in ("train", "test"))


def trained(name: str, flags: str) -> Path:
    if not (args.out / name / "config.json").exists():
        purm(
            "train --model.model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --rm.freeze_backbone "
            f"--data.dataset {TRAIN} --rm.feature_cache {args.features} --ckpt.output_dir {args.out / name} {flags}"
        )
    return args.out / name


def best_of_n() -> str:
    proxy, gold = trained("proxy", "--data.half proxy"), trained("gold", "--data.half gold --rm.method bt")
    found = purm(f"best-of-n {proxy} {TEST} --gold.model_name_or_path {gold} --max_n 16 --weights 0.5 1 2 4 8 --json")
    header = ["λ", *(f"n = {n} (KL {kl:.2f})" for n, kl in zip(found["n"], found["kl"], strict=True)), "Against λ = 0"]
    rows = [[f"{one['weight']:g}", *one["gold"], "{:+.3f} to {:+.3f}".format(*one["gain"])] for one in found["weights"]]
    return markdown(f"Gold of the best of n, on {found['prompts']} prompts", header, rows)


def length_factors() -> str:
    bnrm, rows = trained("bnrm", "--rm.method bnrm"), []
    for limit in (1, 0.5, 0.25):
        model = args.out / f"bnrm-{limit}"
        found = purm(f"factors {bnrm} {TRAIN} --off_length {limit} --prune --out {model} --overwrite --json")
        figures = purm(f"eval {model} {TEST} --json")[str(TEST)]
        accuracy = "{:.3f} ({:.3f}, {:.3f})".format(figures["accuracy"], *figures["interval"])
        name = "None" if limit == 1 else f"Correlation above {limit}"
        rows.append([name, found["alive"], found["main"], figures["length_correlation"], accuracy])
    header = ["Factors switched off", "Factors left", "That carry 90%", "Correlation with length", "Accuracy"]
    return markdown("BNRM without its length factors", header, rows)


keep_freed_memory()
print(best_of_n(), flush=True)
print(length_factors())
