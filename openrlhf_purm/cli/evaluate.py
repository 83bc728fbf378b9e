"""`purm eval`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.table import table
from openrlhf_purm.data.config import PairsAsText
from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.disk import write_text
from openrlhf_purm.errors import require
from openrlhf_purm.evaluation.verdict import verdict
from openrlhf_purm.folders import check_file
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.config import name_models

if TYPE_CHECKING:
    from openrlhf_purm.evaluation.pairs import Evaluation

log = logging.getLogger(__name__)

_DETAILS = {
    "coverage": "accuracy on the least uncertain",
    "auroc": "AUROC of u against",
    "rewardbench": "RewardBench",
    "rewardbench_2": "RewardBench 2",
    "rm_bench": "RM-Bench",
    "section_nll": "NLL on",
    "section_uncertainty": "mean u on",
}


@dataclass(frozen=True)
class Judged:
    uncertainty: str | None = None
    """The uncertainty to evaluate: posterior (the default), overlap, std, or one that a plugin defines."""


@dataclass(frozen=True)
class Flags:
    """Evaluates one or more reward models on each file of held-out pairs."""

    rm: Positional[str]
    """The reward model, from `purm train` or another tool. Give several, separated by commas, to compare each with the
    first."""
    files: Positional[list[str]]
    """Files or hub data sets of pairs."""
    json: bool = False
    """Print one JSON object, keyed by file and then by model if there are several, instead of a table."""
    scores: Path | None = None
    """A JSON Lines file to write each pair's scores to."""
    ood: tuple[str, ...] = ()
    """Files of out-of-distribution samples. The report gives the AUROC with which the uncertainty separates them from
    the pairs."""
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
    models = name_models(split_sources(flags.rm))
    if flags.scores:
        check_file(flags.scores, [*flags.files, *flags.ood])

    from openrlhf_purm.evaluation.pairs import with_leads

    found = {name: _evaluate(path, flags) for name, path in models.items()}
    if flags.scores:
        lines = ({"model": name} | line for name, own in found.items() for one in own.values() for line in one.scores)
        write_text(flags.scores, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
    results = {file: with_leads({name: own[file] for name, own in found.items()}) for file in flags.files}
    if not flags.json:
        yield "\n\n".join(map(_table, results, results.values()))
    else:
        alone = {file: next(iter(own.values())) for file, own in results.items()}
        yield json.dumps(results if len(models) > 1 else alone, indent=2)


def _evaluate(path: str, flags: Flags) -> dict[str, "Evaluation"]:
    """Evaluates one model on every file. It loads the model itself, so that only one is in memory at a time."""
    from openrlhf_purm.evaluation.pairs import evaluate, measuring, uncertainties
    from openrlhf_purm.model.reward_model import RewardModel

    limit, template = flags.data.max_len, flags.data.tokenizer_chat_template
    model = RewardModel.from_pretrained(path, runtime=flags.reward, max_len=limit, chat_template=template)
    penalty, foreign = None, {}
    if model.calibration or flags.ood or flags.penalty.uncertainty:
        penalty = measuring(model, flags.penalty.uncertainty)
        log.info(f"method {model.config.method}, uncertainty {penalty.config.uncertainty}")
        for file in flags.ood:
            foreign[file] = uncertainties(model, read_samples(file, flags.split, tally := Tally()), penalty)
            log.info(f"{file}: {tally.reading}")
    results = {}
    for file in flags.files:
        results[file] = evaluate(model, read_pairs(file, flags.data, flags.split, tally := Tally()), penalty, foreign)
        log.info(f"{file}: {tally.reading}")
        log.info(verdict(results[file].figures))
    return results


def _table(file: str, models: dict[str, dict[str, Any]]) -> str:
    columns = list(map(_flat, models.values()))
    names = dict.fromkeys(name for column in reversed(columns) for name in column)
    rows = [[name, *(column.get(name) for column in columns)] for name in names]
    return f"{file}\n{table([['', *models]] * (len(models) > 1) + rows)}"


def _flat(figures: dict[str, Any]) -> dict[str, Any]:
    official = {"rewardbench", "rewardbench_2", "rm_bench"} & figures.keys()
    details = _DETAILS | ({} if official else {"subsets": "subset"})
    rows = {name: value for name, value in figures.items() if not isinstance(value, dict)}
    return rows | {
        f"{title} {key}": one for name, title in details.items() for key, one in figures.get(name, {}).items()
    }
