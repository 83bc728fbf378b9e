"""The texts. No round sees those of another, so that no cache can help."""

import gzip
import json
import random
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from openrlhf_purm.data.dialects import KNOWN, parse_transcript
from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import Sample

Sides = tuple[Sample, Sample]


def hh_pairs(files: list[Path]) -> Iterator[Sides]:
    rows = [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]
    random.Random(0).shuffle(rows)
    for row in rows:
        sides = [parse_transcript(row[side], KNOWN) for side in ("chosen", "rejected")]
        if all(side[-1].role == "assistant" and side[-1].content for side in sides) and sides[0] != sides[1]:
            yield Sample.from_messages(sides[0]), Sample.from_messages(sides[1])


def random_pairs() -> Iterator[Sides]:
    """For a machine without the data: words at random, in prompts and responses of about HH's lengths."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 7))) for _ in range(2000)]

    def text(median: int) -> str:
        return " ".join(rng.choices(words, k=min(900, 1 + int(median * rng.lognormvariate(0, 0.8)))))

    for _ in count():
        prompt = (Message("user", text(90)),)
        yield Sample(prompt, text(42)), Sample(prompt, text(42))


class Inputs:
    def __init__(self, files: list[Path]) -> None:
        self.source = hh_pairs(files) if files else random_pairs()

    def pairs(self, count: int) -> list[Sample]:
        """The chosen and the rejected sample of each, in turn."""
        found = [side for sides in islice(self.source, count) for side in sides]
        if len(found) < 2 * count:
            raise SystemExit("the files hold too few pairs for this --size")
        return found

    def burst(self, prompts: int, responses: int) -> list[Sample]:
        """Each prompt gets responses from other rows too. They come in no order, as rollouts finish."""
        samples = []
        for _ in range(prompts):
            sides = self.pairs((responses + 1) // 2)[:responses]
            samples += [Sample(sides[0].prompt, side.response) for side in sides]
        return random.Random(0).sample(samples, len(samples))
