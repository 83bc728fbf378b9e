"""`purm prompts`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.config import DataConfig, Reading
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Prints each distinct prompt of some preference pairs as messages, for `purm ppo` and `purm generate`."""

    pairs: Positional[str]
    """Files or hub data sets of pairs, separated by commas."""
    data: Reading = field(default_factory=Reading)


def main(argv: list[str]) -> Iterator[object]:
    flags, tally, seen = parse(Flags, "prompts", argv), Tally(), set()
    for pair in training_pairs(DataConfig(dataset=flags.pairs, **vars(flags.data)), 0, tally):
        sample = pair.chosen
        if sample.group not in seen and any(message.content.strip() for message in sample.prompt):
            seen.add(sample.group)
            row = {"prompt": [message.as_dict() for message in sample.prompt]}
            yield json.dumps(row | ({"tools": sample.tools} if sample.tools else {}), ensure_ascii=False)
    require(seen, f"the pairs in {flags.pairs} have no prompts")
    log.info(f"{tally.reading}; found {len(seen):,} distinct prompts")
