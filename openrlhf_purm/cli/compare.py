"""`purm compare`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from tyro.conf import OmitArgPrefixes, Positional

from openrlhf_purm.chunks import chunks
from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.table import table
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.evaluation.config import SamplingConfig
from openrlhf_purm.reward.config import GoldConfig, JudgeConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Reports how often gold prefers the first policy's response to the second's, with and without length control."""

    first: Positional[str]
    """A policy or, if --prompts is not given, a file of its responses."""
    second: Positional[str]
    """The baseline policy, or a file of its responses to the same prompts."""
    prompts: str | None = None
    """A file of prompts for the two policies to answer."""
    json: bool = False
    """Print one JSON object instead of a table."""
    gold: GoldConfig = field(default_factory=GoldConfig)
    sampling: OmitArgPrefixes[SamplingConfig] = field(default_factory=SamplingConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "compare", argv)
    require(
        flags.gold.model_name_or_path,
        "--gold.model_name_or_path is required: it names the model that decides which response is better",
    )

    from openrlhf_purm.evaluation.win_rate import matched, win_rates
    from openrlhf_purm.progress import progress
    from openrlhf_purm.reward.judge import load_judge

    judge = load_judge(JudgeConfig(**vars(flags.gold)))
    first, second = (_responses(name, flags) for name in (flags.first, flags.second))
    pairs, verdicts = matched(first, second), []
    require(pairs, f"{flags.first} and {flags.second} answer no prompt in common")
    if unmatched := len(first) + len(second) - 2 * len(pairs):
        log.warning(
            f"{unmatched:,} responses have no counterpart for the same prompt on the other side, and are left out"
        )
    with progress("Judging", len(pairs)) as advance:
        for part in chunks(pairs, 128):
            verdicts += judge(part)
            advance(len(part))
    found = win_rates(pairs, verdicts)
    yield (
        json.dumps(found, indent=2)
        if flags.json
        else f"{flags.first} against {flags.second}\n{table([*found.items()])}"
    )


def _responses(name: str, flags: Flags) -> list[Sample]:
    from openrlhf_purm.evaluation.generate import generate

    if flags.prompts:
        return list(generate(name, flags.prompts, 1, flags.sampling))
    samples = list(read_samples(name, flags.sampling.split, tally := Tally()))
    log.info(f"{name}: {tally.reading}")
    return samples
