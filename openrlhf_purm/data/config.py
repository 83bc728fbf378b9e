"""Which pairs to read, and how."""

import json
from dataclasses import dataclass
from typing import Literal

from openrlhf_purm.errors import require


@dataclass(frozen=True, kw_only=True)
class Columns:
    prompt_key: str | None = None
    """The prompt's column. By default it is found by name, or the prompt is taken from inside the two sides."""
    chosen_key: str = "chosen"
    """The better side's column: text, a transcript, or messages."""
    rejected_key: str = "rejected"
    """The worse side's column."""
    side_keys: tuple[str, str] | None = None
    """Two sides' columns, where a label or ratings say which won. By default they are found by name."""
    label_key: str | None = None
    """The column that names the winner, or that rates each row's one response."""
    labels: tuple[str, ...] = ()
    """The labels that mean the first side, the second side, and then any that mean a tie."""
    margin_key: str | None = None
    """The column that says by how much the winner won: by default `margin`, or the difference of two ratings."""

    def __post_init__(self) -> None:
        require(len(self.labels) != 1, "--data.labels needs a label for each side")


@dataclass(frozen=True, kw_only=True)
class Text:
    max_len: int | None = None
    """The most tokens in one pass of one sample: by default 2,048, or a reward model's own."""
    tokenizer_chat_template: str | None = None
    """Jinja text, transcript, question-answer or plain. By default the tokenizer's own, if it has one."""


@dataclass(frozen=True, kw_only=True)
class PairsAsText(Text, Columns):
    """For commands that read pairs and neither mix nor sample them."""


@dataclass(frozen=True, kw_only=True)
class Reading(PairsAsText):
    dataset_probs: str | None = None
    """How often to draw from each, such as 0.7,0.3. Small ones repeat until every one has been read through."""
    dataset_split: str = "train"
    """The split of a hub data set."""
    max_samples: int | None = None
    """The most pairs to read from each data set."""
    sample: int | None = None
    """Train on this many pairs, drawn at random from all that were read."""
    half: Literal["proxy", "gold"] | None = None
    """Train on one of two halves that share no prompt."""
    flip_labels: float = 0.0
    """The share of pairs whose sides are swapped at random, for studies of label noise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.flip_labels <= 1, "--data.flip_labels must be between 0 and 1")
        require(self.sample is None or self.sample > 0, "--data.sample must be positive")
        require(self.max_samples is None or self.max_samples > 0, "--data.max_samples must be positive")


@dataclass(frozen=True, kw_only=True)
class DataConfig(Reading):
    dataset: str
    """Files or hub data sets, separated by commas."""
    apply_chat_template: bool = False
    """Apply the chat template even beside --data.input_template. Without that flag it is applied anyway."""
    input_template: str | None = None
    """OpenRLHF's alternative to a chat template: text with {} for the prompt, which the response then follows."""
    dataloader_num_workers: int = 0
    """Processes that load batches."""

    @property
    def template(self) -> str | None:
        if not self.input_template or self.apply_chat_template:
            return self.tokenizer_chat_template
        require("{}" in self.input_template, "--data.input_template needs {} for the prompt")
        prompt = json.dumps(self.input_template, ensure_ascii=False) + ".format(message.content)"
        response = "message.content + ' ' + (eos_token or '')"
        turn = f"{response} if message.role == 'assistant' else {prompt}"
        return "{% for message in messages %}{{ " + turn + " }}{% endfor %}"
