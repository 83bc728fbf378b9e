"""The texts. No round sees those of another, so that no cache can help."""

import random
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import Sample

Sides = tuple[Sample, Sample]


def pairs_in(files: list[Path]) -> Iterator[Sides]:
    pairs = [(pair.chosen, pair.rejected) for file in files for pair in read_pairs(str(file))]
    random.Random(0).shuffle(pairs)
    return (sides for sides in pairs if not any(side.empty for side in sides))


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
        self.source = pairs_in(files) if files else random_pairs()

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
