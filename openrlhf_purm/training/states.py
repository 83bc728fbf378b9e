"""The backbone's pooled states for a set of pairs, computed once for each distinct sample."""

import hashlib
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.disk import drafted
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.progress import progress
from openrlhf_purm.training import launch, zero3

_CACHE_VERSION = 2
"""Raise it when the same weights and tokens give other states, so that no cache of the old ones is read."""


@dataclass(frozen=True)
class PairStates:
    states: Tensor
    """[n, width] One row for each distinct sample."""
    lengths: Tensor
    """[n] Its tokens."""
    pairs: Tensor
    """[m, 2] The rows of the chosen and the rejected sample."""
    columns: dict[str, Tensor]
    """[m] each: the tokenized data's `target`, `margin`, `group` and `augmented`."""

    def __len__(self) -> int:
        return len(self.pairs)

    def select(self, index: Tensor) -> Self:
        """Some of the pairs, with only the samples that they use."""
        used, pairs = self.pairs[index].unique(return_inverse=True)
        columns = {name: column[index] for name, column in self.columns.items()}
        return type(self)(self.states[used], self.lengths[used], pairs, columns)

    def original(self) -> Self:
        """The pairs that were read, without those that a method added."""
        return self.select(~self.columns["augmented"])

    def log_probs(self, model: RewardModel) -> Tensor:
        """[m] The model's log p(chosen ≻ rejected)."""
        prediction = model.predict(self.states)
        return model.head.log_prob(prediction[self.pairs[:, 0]], prediction[self.pairs[:, 1]])


def compute_states(model: RewardModel, data: Any, cache: Path | None = None) -> PairStates:
    """Runs the backbone over a tokenized data set. With a `cache`, a sample is computed once across runs too.

    In a training with several ranks, all must call this. Each computes its share, and all get the whole.
    """
    folder = cache / _fingerprint(model) if cache else None
    known = _read_cache(folder) if folder else {}
    embed = partial(zero3.embed, model) if zero3.is_partitioned(model) else model.embed
    rows: dict[bytes, int] = {}
    pairs, lengths = [], []
    with progress("Reading with the backbone", 2 * len(data)) as advance:
        for block in data.iter(batch_size=512):
            new: dict[bytes, Tokens] = {}
            for ids in (ids for sides in zip(block["chosen"], block["rejected"], strict=True) for ids in sides):
                key = hashlib.blake2b(np.array(ids, dtype=np.int32).tobytes(), digest_size=16).digest()
                if key not in rows:
                    rows[key] = len(rows)
                    lengths.append(len(ids))
                    if key not in known:
                        new[key] = ids
                pairs.append(rows[key])
            advance(2 * len(block["chosen"]) - len(new))
            states = torch.cat(launch.gather(embed(launch.own_share(list(new.values())), advance).cpu()))
            known.update(zip(new, states, strict=True))
            if folder and new:
                _write_cache(folder, list(new), states)
    return PairStates(
        torch.stack([known[key] for key in rows]),
        torch.tensor(lengths),
        torch.tensor(pairs).view(-1, 2),
        {name: torch.tensor(data[name][:]) for name in ("target", "margin", "group", "augmented")},
    )


def states_and_samples(model: RewardModel, pairs: Sequence[Pair]) -> tuple[PairStates, list[Sample]]:
    """The states of some pairs, and the sample in each of their rows."""
    data = tokenized(pairs, model.render)
    states = compute_states(model, data)
    samples = (side for given in data["given"][:] for side in (pairs[given].chosen, pairs[given].rejected))
    by_row = dict(zip(states.pairs.flatten().tolist(), samples, strict=True))
    return states, [by_row[row] for row in range(len(states.states))]


def _fingerprint(model: RewardModel) -> str:
    """Changes with the backbone's weights, type or pooling."""
    digest = hashlib.sha256(f"{_CACHE_VERSION} {model.backbone.config.model_type} {model.config.pooling}".encode())
    for tensor in (*model.backbone.parameters(), *model.backbone.buffers()):
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def _read_cache(folder: Path) -> dict[bytes, Tensor]:
    known: dict[bytes, Tensor] = {}
    for path in folder.glob("*.safetensors"):
        with suppress(SafetensorError):  # What a damaged file held is computed again.
            shard = load_file(path)
            known.update(zip((key.tobytes() for key in shard["keys"].numpy()), shard["states"], strict=True))
    return known


def _write_cache(folder: Path, keys: list[bytes], states: Tensor) -> None:
    with drafted(folder / f"{uuid.uuid4().hex}.safetensors") as draft:
        save_file({"keys": torch.tensor(list(map(list, keys)), dtype=torch.uint8), "states": states}, draft)
