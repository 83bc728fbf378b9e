"""`purm eval`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.table import table
from openrlhf_purm.data.config import PairsAsText
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig

log = logging.getLogger(__name__)

_DETAILS = {"coverage": "accuracy on the least uncertain", "auroc": "AUROC of u against", "rewardbench": "RewardBench"}


@dataclass(frozen=True)
class Judged:
    uncertainty: str | None = None
    """The u that is judged: posterior (the default), overlap, std or a plugin's."""


@dataclass(frozen=True)
class Flags:
    """Measures a reward model on each file of held-out pairs."""

    rm: Positional[str]
    """The reward model: ours, or another tool's."""
    files: Positional[list[str]]
    """Files or hub data sets of pairs."""
    json: bool = False
    """Print one JSON object, keyed by file, instead of a table."""
    ood: tuple[str, ...] = ()
    """Files of out-of-distribution samples, which the uncertainty should tell from the pairs."""
    split: str = "test"
    """The split of a hub data set."""
    data: PairsAsText = field(default_factory=PairsAsText)
    penalty: Judged = field(default_factory=Judged)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "eval", argv)
    require(flags.files, "name at least one file of pairs")
    for file in flags.files:
        next(read_pairs(file, flags.data, flags.split))

    from openrlhf_purm.evaluation.pairs import evaluate, measuring, uncertainties
    from openrlhf_purm.model.reward_model import RewardModel

    limit, template = flags.data.max_len, flags.data.tokenizer_chat_template
    model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward, max_len=limit, chat_template=template)
    penalty, foreign = None, {}
    if model.calibration or flags.ood or flags.penalty.uncertainty:
        penalty = measuring(model, flags.penalty.uncertainty)
        log.info(f"method {model.config.method}, uncertainty {penalty.config.uncertainty}")
        for file in flags.ood:
            foreign[file] = uncertainties(model, read_samples(file, flags.split, tally := Tally()), penalty)
            log.info(f"{file}: {tally.reading}")
    results = {}
    for file in flags.files:
        tally = Tally()
        results[file] = evaluate(model, read_pairs(file, flags.data, flags.split, tally), penalty, foreign)
        log.info(f"{file}: {tally.reading}")
    yield json.dumps(results, indent=2) if flags.json else "\n\n".join(map(_table, results, results.values()))


def _table(file: str, figures: dict[str, Any]) -> str:
    details = _DETAILS | ({} if "rewardbench" in figures else {"subsets": "subset"})
    rows = {name: value for name, value in figures.items() if not isinstance(value, dict)}
    rows |= {f"{title} {key}": value for name, title in details.items() for key, value in figures.get(name, {}).items()}
    return f"{file}\n{table(list(rows.items()))}"
