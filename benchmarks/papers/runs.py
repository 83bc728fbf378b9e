"""Trains the benchmark's models with the package's own training code, and keeps what each says about its test data."""

import hashlib
import json
import random
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import set_seed

from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.files import read_rows
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.training.calibrate import finish
from openrlhf_purm.training.config import AdamConfig, LoopConfig, TrainConfig
from openrlhf_purm.training.frozen import fit_head
from openrlhf_purm.training.run import train
from openrlhf_purm.training.states import PairStates, compute_states
from openrlhf_purm.uncertainty.overlap import Overlap, bhattacharyya
from openrlhf_purm.uncertainty.posterior import Posterior

FROZEN, TINY = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"
SEEDS, TUNING_SEED = (1, 2, 3), 100
FOREIGN = ("math", "legal", "chinese")
SPOILED = ("repeated", "shuffled", "off topic")
RRM_SHARE = {"hh-helpful": 0.14, "arguments": 0.025}
"""About 200 pairs of each are augmented, since every foreign response is a new pass of the backbone."""

Result = dict[str, Tensor]


@dataclass(frozen=True)
class Run:
    data: str
    method: str
    options: tuple[tuple[str, object], ...] = ()
    lr: float = 0.0
    seed: int = TUNING_SEED
    share: float = 1.0
    flipped: float = 0.0
    finetune: bool = False

    @property
    def tuning(self) -> bool:
        """A tuning run never sees the test file: it holds out a quarter of the training prompts."""
        return self.seed == TUNING_SEED


def held_out(group: Tensor | int) -> Tensor | bool:
    return group // 2 % 4 == 0


class Lab:
    def __init__(self, data: Path, out: Path) -> None:
        self.data, self.out = data, out
        (out / "results").mkdir(parents=True, exist_ok=True)
        self.backbone = RewardModel.from_backbone(FROZEN, "bt")
        self.states = cache(self._states)

    def tuned(self, run: Run) -> Run:
        """Every method gets the same three learning rates, and takes the one with the lowest held-out NLL."""
        rates = (3e-5, 1e-4, 3e-4) if run.finetune else (1e-4, 3e-4, 1e-3)
        return max((replace(run, lr=lr) for lr in rates), key=lambda trial: self.result(trial)["log_prob"].mean())

    def seeds(self, run: Run) -> list[Result]:
        return [self.result(replace(run, seed=seed)) for seed in SEEDS]

    def result(self, run: Run) -> Result:
        path = self.out / "results" / hashlib.sha256(json.dumps(asdict(run)).encode()).hexdigest()[:16]
        if not path.exists():
            start = time.perf_counter()
            result = self._finetuned(run) if run.finetune else self._frozen(run)
            save_file({name: value.clone().contiguous() for name, value in result.items()}, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
            print(f"{run}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
        return load_file(path)

    def file(self, data: str, split: str) -> str:
        return str(self.data / "pairs" / f"{data}.{split}.jsonl.gz")

    def pairs(self, data: str, split: str) -> list[Pair]:
        """The margin of an `arguments` pair is its winner's lead, as a share of the votes."""
        pairs = list(read_pairs(self.file(data, split)))
        if data != "arguments":
            return pairs
        votes = (
            [row[f"votes_{side}"] for side in ("chosen", "rejected", "equal")]
            for row in read_rows(self.file(data, split))
        )
        return [
            replace(pair, margin=(won - lost) / (won + lost + even))
            for pair, (won, lost, even) in zip(pairs, votes, strict=True)
        ]

    def _states(self, data: str, part: str) -> PairStates:
        if part in ("train", "test"):
            pairs = self.pairs(data, part)
        elif part == "rrm":
            head = self.backbone.with_method("rrm", {"share": RRM_SHARE[data]}).head
            pairs = list(head.augment(iter(self.pairs(data, "train")), random.Random(0)))
        else:  # Unlabelled samples, two to a row.
            samples = (
                list(read_samples(str(self.data / "ood" / f"{part}.jsonl.gz")))
                if part in FOREIGN
                else self._spoiled(data, part)
            )
            pairs = list(map(Pair, samples[0::2], samples[1::2]))
        return compute_states(self.backbone, tokenized(pairs, self.backbone.render), self.out / "features")

    def _spoiled(self, data: str, how: str) -> list[Sample]:
        """Bad responses to the test prompts, so that only the response tells them from the test samples."""
        rng = random.Random(0)
        samples = list(dict.fromkeys(pair.chosen for pair in self.pairs(data, "test")))
        spoiled = []
        for sample in rng.sample(samples, 60):
            words = sample.response.split()
            other = rng.choice([other for other in samples if other.prompt != sample.prompt])
            ways = {
                "repeated": (words[:4] * len(words))[: len(words)],
                "shuffled": rng.sample(words, len(words)),
                "off topic": other.response.split(),
            }
            spoiled.append(Sample(sample.prompt, " ".join(ways[how])))
        return spoiled

    def _frozen(self, run: Run) -> Result:
        set_seed(run.seed)
        data = self.states(run.data, "rrm" if run.method == "rrm" else "train")
        test = self.states(run.data, "test")
        if run.tuning:
            held = held_out(data.columns["group"])
            data, test = data.select(~held), data.select(held).original()
        data = data.select(torch.randperm(len(data))[: round(run.share * len(data))])
        flip = torch.rand(len(data), 1) < run.flipped
        data = replace(data, pairs=torch.where(flip, data.pairs.flip(1), data.pairs))
        model = self.backbone.with_method(run.method, dict(run.options))
        fit_head(model, data, LoopConfig(), AdamConfig(lr=run.lr))
        finish(model, data.original())

        result = _judge(model, test)
        parts = (
            {"test": test}
            | {name: self.states("", name) for name in FOREIGN}
            | {name: self.states(run.data, name) for name in SPOILED}
        )
        for name, part in ({} if run.tuning else parts).items():
            result |= {f"{name}/{kind}": values for kind, values in _uncertainties(model, part).items()}
        if run.method == "bnrm":
            active = model.predict(test.states).features > 1e-6
            result |= {
                "active": active.float().mean(),
                "used": ((model.head.phi_mean > 1e-6) & active.any(0)).sum().float(),
            }
        return result

    def _finetuned(self, run: Run) -> Result:
        pairs, test = self.pairs(run.data, "train"), self.pairs(run.data, "test")
        if run.tuning:
            pairs, test = ([pair for pair in pairs if held_out(prompt_group(pair)) == side] for side in (False, True))
        with tempfile.TemporaryDirectory() as folder:
            rows = ({"chosen": _messages(pair.chosen), "rejected": _messages(pair.rejected)} for pair in pairs)
            Path(folder, "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags = (
                f"--model.model_name_or_path {TINY} --rm.method {run.method} --adam.lr {run.lr} "
                f"--train.seed {run.seed} --train.batch_size 32 --data.max_len 128 --rm.calibration_pairs 64 "
                f"--data.dataset {folder}/pairs.jsonl --ckpt.output_dir {folder}/model"
            )
            model = train(parse(TrainConfig, "train", flags.split()))
        return _judge(model, compute_states(model, tokenized(test, model.render)))


def _messages(sample: Sample) -> list[dict[str, str]]:
    return [*(message._asdict() for message in sample.prompt), {"role": "assistant", "content": sample.response}]


def _judge(model: RewardModel, test: PairStates) -> Result:
    reward = model.predict(test.states).mean[test.pairs]
    columns = {name: test.columns[name] for name in ("group", "margin")}
    return {"gap": reward[:, 0] - reward[:, 1], "log_prob": test.log_probs(model), "pairs": test.pairs, **columns}


def _uncertainties(model: RewardModel, part: PairStates) -> Result:
    """Each sample's raw u of every kind, and its length."""
    prediction = model.predict(part.states)
    kinds = {
        "posterior": Posterior(model.calibration)(prediction),
        "length": part.lengths.float(),
        "reward": prediction.mean,
    }
    if prediction.std is not None:
        within = bhattacharyya(prediction.mean[:, None], prediction.std[:, None], prediction.mean, prediction.std)
        kinds["overlap within"] = (within.sum(1) - 1) / (len(within) - 1)
        kinds |= {"std": prediction.std, "overlap": Overlap(model.calibration, window=0)(prediction)}
    return kinds
