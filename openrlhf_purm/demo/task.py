"""The demo's task: a tiny policy finishes the first words of a review. Its pairs are labelled by gold, a model."""

import json
from collections.abc import Iterable
from itertools import cycle, islice, product
from pathlib import Path

import torch

from openrlhf_purm.data.dialects import make_sample
from openrlhf_purm.data.tokenized import chunks
from openrlhf_purm.demo import gold
from openrlhf_purm.ppo.sampling import Sampler, SamplingParams
from openrlhf_purm.progress import progress

POLICY = "EleutherAI/pythia-14m"
PROXY_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
NEW_TOKENS = 20
"""Every response has this many: gold cannot judge the fluency or the repetition of two or three words."""

_SUBJECTS = ("The movie", "This film", "The book", "The show", "The story", "The acting", "The food", "The hotel")
PROMPTS = [" ".join(words) for words in product(_SUBJECTS, ("was", "is", "felt", "seemed"))]


def write_prompts(path: Path, count: int) -> None:
    _write(path, ({"prompt": prompt} for prompt in islice(cycle(PROMPTS), count)))


def write_pairs(path: Path, count: int, seed: int) -> None:
    """Two samples of the starting policy for each prompt. The first wins with probability S(2 · its lead in gold)."""
    torch.manual_seed(seed)
    sampler = Sampler(POLICY, seed + 1)  # PPO samples with `seed`, and must not draw these same responses.
    rows = []
    with progress("Making model-labelled pairs", count) as advance:
        for prompts in chunks(islice(cycle(PROMPTS), count), 32):
            twice = [prompt for prompt in prompts for _ in range(2)]
            ids = sampler.tokenizer(twice).input_ids
            completions = sampler(ids, [NEW_TOKENS] * len(ids), SamplingParams(min_tokens=NEW_TOKENS))
            samples = [
                make_sample(prompt, completion.text) for prompt, completion in zip(twice, completions, strict=True)
            ]
            golds = torch.tensor(gold.score(samples)).view(-1, 2)
            first_wins = torch.bernoulli(torch.sigmoid(2 * (golds[:, 0] - golds[:, 1])))
            for prompt, sides, wins in zip(prompts, chunks(samples, 2), first_wins, strict=True):
                chosen, rejected = sides if wins else reversed(sides)
                rows.append({"prompt": prompt, "chosen": chosen.response, "rejected": rejected.response})
            advance(len(prompts))
    _write(path, rows)


def _write(path: Path, rows: Iterable[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
