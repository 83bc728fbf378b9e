"""Reads a run's prompts before it starts, and gives them to OpenRLHF's trainer in place of its own loader."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest.mock import patch

from openrlhf.datasets import PromptDataset
from openrlhf.trainer import ppo_trainer
from openrlhf.utils.utils import get_tokenizer

from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.prompts import Prompt, PromptReader
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.selection import mixing_order, mixing_weights
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import loading

log = logging.getLogger(__name__)


class RunData(NamedTuple):
    training: list[Prompt]
    evaluation: list[Prompt]
    reference: list[Sample]


def read_data(args: Any, reference: str | None) -> RunData:
    """Reads the run's prompts, choosing the same rows in the same order as OpenRLHF would."""
    data, policy = args.data, args.actor.model_name_or_path
    with loading(policy):
        tokenizer = get_tokenizer(policy, None, use_fast=not data.disable_fast_tokenizer)
    require(
        tokenizer.chat_template or not data.apply_chat_template,
        f"{policy} has no chat template, so leave out --data.apply_chat_template",
    )
    reader = PromptReader(tokenizer, data.input_key, data.label_key, data.apply_chat_template, data.input_template)

    def read(source: str, split: str) -> list[Prompt]:
        require(
            not args.use_ms or Path(source).exists(), f"download {source} from ModelScope first, and name its files"
        )
        prompts = list(islice(reader(source, split, tally := Tally()), data.max_samples))
        require(prompts, f"{source} has no prompts: {tally.reading}")
        log.info(f"{source}: {tally.reading}; kept {len(prompts):,} prompts")
        return prompts

    parts = [read(source, data.prompt_split) for source in split_sources(data.prompt_dataset)]
    training = _mixed(parts, data.prompt_probs, args.train.seed) if data.prompt_probs else list(chain(*parts))
    evaluation = (
        [read(source, args.eval.split) for source in split_sources(args.eval.dataset)] if args.eval.dataset else []
    )
    prompts = RunData(
        training[: data.max_samples],
        list(chain(*evaluation))[: data.max_samples],
        list(read_samples(reference)) if reference else [],
    )
    if len(prompts.training) < args.rollout.batch_size:
        log.warning(
            f"each episode has only one step, with a partial batch: there are {len(prompts.training):,} prompts, and "
            f"--rollout.batch_size is {args.rollout.batch_size:,}. Lower that and --train.batch_size, or raise "
            "--train.num_episodes"
        )
    return prompts


def _mixed(parts: list[list[Prompt]], probabilities: str, seed: int) -> list[Prompt]:
    weights = mixing_weights(probabilities, len(parts), "--data.prompt_probs")
    streams = list(map(cycle, parts))
    return [next(streams[part]) for part in mixing_order(list(map(len, parts)), weights, seed)]


class PromptList(PromptDataset):
    """A data set whose labels are whole `Prompt` objects. OpenRLHF passes labels to the executor unchanged."""

    def __init__(self, prompts: list[Prompt]) -> None:
        self.prompts, self.labels = [prompt.text for prompt in prompts], prompts
        self.images, self.datasources = [None] * len(prompts), [prompt.datasource for prompt in prompts]

    def select(self, _: range) -> Self:
        """Returns all the prompts, which are already limited to --data.max_samples."""
        return self


@contextmanager
def loading_instead(data: RunData) -> Iterator[None]:
    """Makes OpenRLHF's `prepare_datasets` use our prompts. It loads the training set first, then the evaluation set."""
    with (
        patch.object(ppo_trainer, "blending_datasets", side_effect=map(PromptList, (data.training, data.evaluation))),
        patch.object(ppo_trainer, "PromptDataset", lambda prompts, *_, **__: prompts),
    ):
        yield
