"""The Robust Reward Model (Liu et al. 2025)."""

from collections.abc import Iterator
from itertools import combinations, product
from random import Random

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.methods.bt import BradleyTerry


class RRM(BradleyTerry):
    """Bradley–Terry with added pairs, which teach the model that style earns nothing unless it answers the prompt.

    For each pair, or for a fraction `share` of them, four responses are taken from two pairs with other prompts. They
    give 14 new pairs: 8 in which one of the pair's own responses beats a borrowed one, and 6 ties between borrowed
    ones.
    """

    def __init__(self, width: int, *, share: float = 1.0) -> None:
        super().__init__(width)
        self.share = share

    def augment(self, pairs: Iterator[Pair], rng: Random) -> Iterator[Pair]:
        for pool in chunks(pairs, 16_384):
            for pair in pool:
                yield pair
                prompt, tools = pair.chosen.prompt, pair.chosen.tools
                others = [other for other in rng.sample(pool, min(len(pool), 16)) if other.chosen.prompt != prompt]
                if rng.random() < self.share:
                    foreign = [Sample(prompt, side.turns, tools) for o in others[:2] for side in (o.chosen, o.rejected)]
                    yield from (Pair(*both, augmented=True) for both in product((pair.chosen, pair.rejected), foreign))
                    yield from (Pair(*both, target=0.5, augmented=True) for both in combinations(foreign, 2))
