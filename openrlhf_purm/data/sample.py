"""What a reward model scores, and what it learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import shorten
from typing import Any, NamedTuple, Self

from openrlhf_purm.errors import UserError

MAX_CHARACTERS = 2_000_000
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Sample:
    """One response to the messages before it."""

    prompt: tuple[Message, ...]
    response: str

    def __post_init__(self) -> None:
        texts = [self.response, *(message.content for message in self.prompt)]
        if (size := sum(map(len, texts))) > MAX_CHARACTERS:
            raise UserError(f"a sample has {size:,} characters, and the limit is {MAX_CHARACTERS:,}")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the text holds half of a character ({error.object[error.start]!r})") from None

    @classmethod
    def from_messages(cls, messages: Sequence[Message]) -> Self:
        if not messages or messages[-1].role != "assistant":
            raise UserError("the last message must be the assistant's response")
        return cls(tuple(messages[:-1]), messages[-1].content)

    @property
    def plain_prompt(self) -> str | list[dict[str, str]]:
        """For JSON: text if the prompt is one message, and otherwise its messages."""
        return self.prompt[0].content if len(self.prompt) == 1 else [message._asdict() for message in self.prompt]

    def __str__(self) -> str:
        prompt = self.prompt[-1].content if self.prompt else ""
        return f"prompt {shorten(prompt[:200], 60)!r}, response {shorten(self.response[:200], 60)!r}"


@dataclass(frozen=True)
class Pair:
    chosen: Sample
    rejected: Sample
    margin: float = 0.0
    """How much better the chosen response is, where the data says so."""
    subset: str | None = None
    """The part of a benchmark that it comes from."""
    target: float = 1.0
    """The probability that the chosen response is the better."""
    augmented: bool = False
    """A method made it up, so it is trained on and nothing else."""


def read_messages(value: Any) -> list[Message]:
    """Messages from a list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    messages = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Message):
            item = item._asdict()
        fields = item if isinstance(item, Mapping) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise UserError(f"expected text, or messages with a `role` and text `content`, but found {item!r:.80}")
        messages.append(Message(_ROLES.get(role.lower(), role.lower()), content.strip()))
    return messages
