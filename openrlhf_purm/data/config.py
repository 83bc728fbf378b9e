"""Which pairs to read, and how."""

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


@dataclass(frozen=True, kw_only=True)
class DataConfig(Columns):
    dataset: str
    """Files or hub data sets, separated by commas."""
    dataset_probs: str | None = None
    """How often to draw from each, such as 0.7,0.3. Small ones repeat until every one has been read through."""
    dataset_split: str = "train"
    """The split of a hub data set."""
    max_samples: int | None = None
    """The most pairs to read from each data set."""
    half: Literal["proxy", "gold"] | None = None
    """Train on one of two halves that share no prompt."""
    flip_labels: float = 0.0
    """The share of pairs whose sides are swapped at random, for studies of label noise."""
    max_len: int = 2048
    """The most tokens in one pass of one sample. It is saved with the model."""
    tokenizer_chat_template: str | None = None
    """Jinja text, transcript or question-answer. By default the tokenizer's own, or transcript if it has none."""
    apply_chat_template: bool = False
    """Accepted for OpenRLHF's scripts. A chat template is always applied."""
    dataloader_num_workers: int = 0
    """Processes that load batches."""

    def __post_init__(self) -> None:
        require(0 <= self.flip_labels <= 1, "--data.flip_labels must be between 0 and 1")
        require(self.max_samples is None or self.max_samples > 0, "--data.max_samples must be positive")
