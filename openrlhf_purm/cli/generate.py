"""`purm generate`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from tyro.conf import OmitArgPrefixes, Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.samples import as_row
from openrlhf_purm.errors import require
from openrlhf_purm.evaluation.config import SamplingConfig


@dataclass(frozen=True)
class Flags:
    """Prints a policy's responses as JSON lines, for `purm best-of-n`, `select`, `compare` or `score`."""

    policy: Positional[str]
    """A language model, or a LoRA adapter of one."""
    prompts: Positional[str]
    """A file or a hub data set of prompts."""
    count: int = 1
    """How many responses to sample for each prompt."""
    sampling: OmitArgPrefixes[SamplingConfig] = field(default_factory=SamplingConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "generate", argv)
    require(flags.count > 0, "--count must be positive")

    from openrlhf_purm.evaluation.generate import generate

    for sample in generate(flags.policy, flags.prompts, flags.count, flags.sampling):
        yield json.dumps(as_row(sample), ensure_ascii=False)
