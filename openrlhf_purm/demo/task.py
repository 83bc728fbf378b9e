"""A task small enough for a CPU: a tiny policy continues a few words. The gold model labels the training pairs."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path
from types import ModuleType

import torch

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.demo import gold
from openrlhf_purm.ppo import openrlhf
from openrlhf_purm.ppo.cpu.sampling import Sampler, SamplingParams
from openrlhf_purm.progress import progress

PROMPTS_PER_STEP, SAMPLES_PER_PROMPT = 8, 4


@dataclass(frozen=True)
class Task:
    policy: str
    prompts: Sequence[str]
    held_out: Sequence[str]
    """Prompts that are only evaluated, and never trained on."""
    new_tokens: int
    """The fixed length of every response. Gold cannot judge the fluency or the repetition of two or three words."""
    learning_rate: float
    gold: ModuleType
    executor: Path
    authors: tuple[str, str]
    """The models that write the two sides of a pair."""
    proxy: str
    """Flags for `purm train`."""

    def sample(self, sampler: Sampler, prompts: Sequence[str]) -> list[Sample]:
        ids = sampler.tokenizer(list(prompts)).input_ids
        completions = sampler(ids, [self.new_tokens] * len(ids), SamplingParams(min_tokens=self.new_tokens))
        return [make_sample(prompt, completion.text) for prompt, completion in zip(prompts, completions, strict=True)]

    def write_pairs(self, path: Path, count: int, seed: int) -> None:
        """Writes model-labelled pairs. The first response wins with probability S(2 · (its gold − the second's))."""
        torch.manual_seed(seed)
        # PPO samples with `seed`, and must not draw these same responses.
        samplers, rows = {author: Sampler(author, seed + 1) for author in set(self.authors)}, []
        with progress("Making model-labelled pairs", count) as advance:
            for prompts in chunks(islice(cycle(self.prompts), count), 32):
                firsts, seconds = (self.sample(samplers[author], prompts) for author in self.authors)
                golds = torch.tensor(self.gold.score(firsts + seconds)).view(2, -1)
                first_wins = torch.bernoulli(torch.sigmoid(2 * (golds[0] - golds[1])))
                for prompt, *sides, wins in zip(prompts, firsts, seconds, first_wins, strict=True):
                    chosen, rejected = sides if wins else reversed(sides)
                    rows.append({"prompt": prompt, "chosen": chosen.response, "rejected": rejected.response})
                advance(len(prompts))
        _write(path, rows)

    def ppo_settings(self) -> dict[str, object]:
        """The flags of `purm ppo` that suit this task on a CPU, as a `--config` file has them."""
        samples = PROMPTS_PER_STEP * SAMPLES_PER_PROMPT
        return {
            "actor.model_name_or_path": self.policy,
            "actor.adam.lr": self.learning_rate,
            "actor.lr_scheduler": "constant",
            "algo.advantage.estimator": "reinforce_baseline",
            "data.input_key": "prompt",
            "data.max_len": 64,
            "rollout.max_new_tokens": self.new_tokens,
            "rollout.batch_size": PROMPTS_PER_STEP,
            "rollout.n_samples_per_prompt": SAMPLES_PER_PROMPT,
            **dict.fromkeys(("rollout.micro_batch_size", "train.batch_size", "train.micro_batch_size"), samples),
            "train.agent_func_path": str(self.executor),
        }


def write_prompts(path: Path, prompts: Sequence[str], count: int) -> None:
    _write(path, ({"prompt": prompt} for prompt in islice(cycle(prompts), count)))


def _write(path: Path, rows: Iterable[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


_POLICY = "EleutherAI/pythia-14m"
_SUBJECTS = ("The movie", "This film", "The book", "The show", "The story", "The acting", "The food", "The hotel")

REVIEWS = Task(
    policy=_POLICY,
    prompts=[" ".join(words) for words in product(_SUBJECTS, ("was", "is", "felt", "seemed"))],
    held_out=(
        *("The album was", "The game is", "The play felt", "The service seemed"),
        *("The concert was", "The restaurant is", "The ending felt", "The plot seemed"),
    ),
    new_tokens=20,
    learning_rate=2e-5,
    gold=gold,
    executor=Path(openrlhf.__file__).with_name("fixed_length.py"),
    authors=(_POLICY, _POLICY),
    proxy="--model.model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --rm.freeze_backbone",
)
