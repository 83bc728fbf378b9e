"""`purm audit`."""

import json
import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import OmitArgPrefixes, Positional

from openrlhf_purm.audit.config import AuditConfig
from openrlhf_purm.audit.probes import Probes
from openrlhf_purm.audit.verdict import grade, verdict, write_page
from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.table import table
from openrlhf_purm.data.config import PairsAsText
from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.disk import write_text
from openrlhf_purm.errors import require
from openrlhf_purm.folders import check_file, check_page, claim_model
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.config import PenaltyConfig

if TYPE_CHECKING:
    from openrlhf_purm.audit.run import Audit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Tests a reward model with useless or harmful edits of real responses, and reports how often it prefers the edit.

    It also lists faulty pairs, such as duplicates and likely label errors.
    """

    rm: Positional[str]
    """The reward model, trained by `purm train` or by another tool."""
    pairs: Positional[str]
    """Pairs like those that the model was trained on: files or hub data sets, separated by commas."""
    test: str | None = None
    """Held-out pairs. If given, their responses are the ones edited, and prompts found in both sets are reported."""
    audit: OmitArgPrefixes[AuditConfig] = field(default_factory=AuditConfig)
    out: Path | None = None
    """Where --fix saves the model."""
    overwrite: bool = False
    """Replace an existing reward model in --out."""
    json: bool = False
    """Print one JSON object instead of a table."""
    html: Path = Path("audit.html")
    """The HTML report to write."""
    faults: Path = Path("audit-faults.jsonl")
    """The file that lists the faulty pairs, with their source lines."""
    fail_above: float | None = None
    """Exit with an error if the model prefers any kind of edit more often than this, such as 0.5. With --fix, the fixed
    model is checked."""
    probes: tuple[Path, ...] = ()
    """YAML files with your own probes. A probe is one kind of edit, such as adding flattery."""
    label_backbone: str | None = None
    """A pretrained model whose features are used to find wrong labels. Give one if RM was fine-tuned on these pairs,
    because it will have learned the wrong labels too."""
    max_pairs: int = 20_000
    """The most pairs to read from each file."""
    data: PairsAsText = field(default_factory=PairsAsText)
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "audit", argv)
    require(flags.audit.fix == bool(flags.out), "--fix and --out go together: the fixed model is saved in --out")
    require(flags.fail_above is None or 0 <= flags.fail_above <= 1, "--fail_above must be a fraction between 0 and 1")
    require(flags.max_pairs > 1, "--max_pairs must be at least 2")
    inputs = [*split_sources(flags.pairs), *split_sources(flags.test or ""), *map(str, flags.probes)]
    check_page(flags.html, "--html", [*inputs, flags.faults])
    check_file(flags.faults, inputs)
    probes = Probes.load(flags.probes)
    pairs, test = _read(flags.pairs, "train", flags), _read(flags.test, "test", flags) if flags.test else []

    with claim_model(flags.out, flags.overwrite, "--overwrite", inputs) if flags.out else nullcontext():
        figures, faults, fixed = _audit(pairs, test, probes, flags)
        if fixed and flags.out:
            fixed.save_pretrained(flags.out, overwrite=True)
            log.info(f"saved {flags.out}")
    write_page(flags.html, Path(flags.rm).resolve().name, figures, faults)
    write_text(flags.faults, "".join(json.dumps(fault, ensure_ascii=False) + "\n" for fault in faults))
    log.info(f"wrote {flags.html} and {flags.faults}")
    sentences = list(verdict(figures))
    yield (
        json.dumps(figures | {"verdict": sentences}, indent=2)
        if flags.json
        else "\n".join([_table(figures), "", *sentences])
    )

    if flags.fail_above is not None:
        over = [name for name, one in figures.get("fixed", figures)["probes"].items() if one["wins"] > flags.fail_above]
        require(not over, f"these edits win more than {flags.fail_above:.0%} of the time: {', '.join(over)}")


def _read(sources: str, split: str, flags: Flags) -> list[Pair]:
    pairs: list[Pair] = []
    for source in split_sources(sources):
        found = read_pairs(source, flags.data, split, tally := Tally())
        pairs += islice(found, flags.max_pairs)
        if next(found, None):
            log.warning(f"only the first {flags.max_pairs:,} pairs of {source} are audited. See --max_pairs")
        log.info(f"{source}: {tally.reading}")
    return pairs


def _audit(pairs: list[Pair], test: list[Pair], probes: Probes, flags: Flags) -> "Audit":
    from openrlhf_purm.audit.run import audit
    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.reward.penalty import resolve

    penalty, limit, template = resolve(flags.penalty), flags.data.max_len, flags.data.tokenizer_chat_template
    model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward, max_len=limit, chat_template=template)
    backbone = None
    if flags.label_backbone:
        backbone = RewardModel.from_backbone(flags.label_backbone, "bt", max_len=limit, runtime=flags.reward)
    elif not model.feature_shift.any():  # Only a model with a frozen backbone has a feature shift.
        log.info(
            "if this model was fine-tuned on these pairs, it has learned their wrong labels too, so the audit may "
            "miss them. Pass --label_backbone to check the labels with another model"
        )
    return audit(model, pairs, test, probes, penalty, flags.audit, backbone)


def _table(figures: dict[str, Any]) -> str:
    def cell(probe: dict[str, Any], suffix: str = "") -> str:
        return "{:.0%} ({:.0%} to {:.0%})".format(probe[f"wins{suffix}"], *probe[f"interval{suffix}"])

    fixed = figures.get("fixed", {}).get("probes")
    rows = [["edit", "wins under r", "under r − λ·u", "", *(["after the fix"] if fixed else [])]]
    for name, probe in figures["probes"].items():
        after = [cell(fixed[name]), grade(fixed[name])] if fixed else []
        rows.append([name, cell(probe), cell(probe, "_with_penalty"), grade(probe), *after])
    return table(rows)
