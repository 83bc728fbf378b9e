"""Which pairs to read, and how."""

import json
from dataclasses import dataclass
from typing import Literal

from openrlhf_purm.errors import require


@dataclass(frozen=True, kw_only=True)
class Columns:
    prompt_key: str | None = None
    """The column with the prompt. By default it is detected by name, or the prompt is extracted from the chosen and
    rejected conversations."""
    chosen_key: str = "chosen"
    """The column with the preferred response, as text, a transcript or messages."""
    rejected_key: str = "rejected"
    """The column with the rejected response."""
    side_keys: tuple[str, str] | None = None
    """The two response columns, for data in which a label or ratings say which is better. By default they are detected
    by name."""
    label_key: str | None = None
    """The column that names the winner or, if each row has one response, that rates it."""
    labels: tuple[str, ...] = ()
    """The label values that mean the first response won, the second won, and then any that mean a tie."""
    margin_key: str | None = None
    """The column with the strength of the preference. By default it is `margin`, or the difference of two ratings."""

    def __post_init__(self) -> None:
        require(len(self.labels) != 1, "--data.labels needs a label for each side, as in: --data.labels FIRST SECOND")


@dataclass(frozen=True, kw_only=True)
class Text:
    max_len: int | None = None
    """The most tokens of one sample in one forward pass. By default it is 2,048, or a reward model's saved limit."""
    tokenizer_chat_template: str | None = None
    """The chat template: Jinja text, or the name transcript, question-answer or plain. By default it is the tokenizer's
    own, or transcript if it has none."""


@dataclass(frozen=True, kw_only=True)
class PairsAsText(Text, Columns):
    """The data settings of commands that read pairs without mixing or sampling them."""


@dataclass(frozen=True, kw_only=True)
class Reading(PairsAsText):
    dataset_probs: str | None = None
    """The probability of drawing from each data set, such as 0.7,0.3. A data set that runs out repeats until all have
    been read once."""
    dataset_split: str = "train"
    """The split of a hub data set."""
    max_samples: int | None = None
    """The most pairs to read from each data set."""
    sample: int | None = None
    """Train on this many pairs, drawn at random from all that were read."""
    half: Literal["proxy", "gold"] | None = None
    """Split the pairs into two halves that share no prompt, and use only this half."""
    flip_labels: float = 0.0
    """The fraction of pairs whose chosen and rejected responses are swapped at random, to study label noise."""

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
    """Apply the chat template even if --data.input_template is set. Otherwise it is always applied."""
    input_template: str | None = None
    """OpenRLHF's alternative to a chat template: text with {} in place of the prompt. The response is appended
    to it."""
    dataloader_num_workers: int = 0
    """The number of processes that load batches."""

    @property
    def template(self) -> str | None:
        if not self.input_template or self.apply_chat_template:
            return self.tokenizer_chat_template
        require("{}" in self.input_template, "--data.input_template needs {} for the prompt")
        prompt = json.dumps(self.input_template, ensure_ascii=False) + ".format(message.content)"
        response = "message.content + ' ' + (eos_token or '')"
        turn = f"{response} if message.role == 'assistant' else {prompt}"
        return "{% for message in messages %}{{ " + turn + " }}{% endfor %}"
