"""`Sample`, which a reward model scores, and `Pair`, which it trains on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any, Self

from openrlhf_purm.data.messages import Message, read_messages, read_tools, to_json
from openrlhf_purm.errors import UserError, require

MAX_CHARACTERS = 2_000_000
STRAY_SPACE = 3
"""The most white space characters that are stripped from either end of a message, as artefacts of saving or decoding. A
longer run is indentation or padding, which the model must see, so it is kept."""


@dataclass(frozen=True, init=False)
class Sample:
    """A prompt and one response to it. An agent's response can be several turns, including tool results."""

    prompt: tuple[Message, ...]
    turns: tuple[Message, ...]
    """The messages of the response. The last one is from the assistant."""
    tools_json: str

    def __init__(self, prompt: Sequence[Any], response: Any, tools: Any = None, finished: bool = True) -> None:
        """`response` is text or messages. `finished` is false if a limit on tokens cut it off."""
        turns = [Message("assistant", response)] if isinstance(response, str) else read_messages(response)
        require(turns and turns[-1].role == "assistant", "the last message must be the assistant's response")
        if not finished:
            turns[-1] = turns[-1]._replace(finished=False)
        tools = tools and read_tools(tools)
        object.__setattr__(self, "prompt", tuple(map(_tidy, read_messages(prompt))))
        object.__setattr__(self, "turns", tuple(map(_tidy, turns)))
        object.__setattr__(self, "tools_json", to_json(tools) if tools else "")
        _check([self.tools_json, *(text for m in self.messages for text in (m.content, m.reasoning, m.other_fields))])

    @classmethod
    def from_messages(cls, messages: Any, tools: Any = None, finished: bool = True) -> Self:
        """Splits a conversation. The response is the last message, plus any tool calls and results just before it."""
        messages = read_messages(messages)
        roles, start = [message.role for message in messages], max(0, len(messages) - 1)
        while start and (roles[start - 1] == "tool" or roles[start - 1 : start + 1] == ["assistant", "tool"]):
            start -= 1
        return cls(messages[:start], messages[start:], tools, finished)

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.prompt + self.turns

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The definitions of the tools that the assistant could call."""
        return json.loads(self.tools_json or "[]")

    @property
    def response(self) -> str:
        """The text of the assistant's turns. Their reasoning and tool calls are in `turns`."""
        return "\n\n".join(turn.content for turn in self.turns if turn.role == "assistant" and turn.content)

    @property
    def finished(self) -> bool:
        return self.turns[-1].finished

    @property
    def empty(self) -> bool:
        return not any(turn.content.strip() or turn.reasoning or turn.tool_calls for turn in self.turns)

    @property
    def context(self) -> tuple[tuple[Message, ...], str]:
        """The prompt and the tools. Samples with the same context are responses to the same question."""
        return self.prompt, self.tools_json

    @property
    def group(self) -> int:
        """A hash of the context, which is the same in every process."""
        return int.from_bytes(hashlib.blake2b(json.dumps(self.context).encode(), digest_size=7).digest())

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
    """Whether a method generated this pair. Such a pair is used only for training."""
    question: str | None = None
    """In a benchmark, pairs with the same value form one question, which is correct only if all its pairs are."""
    styles: tuple[int, int] | None = None
    """In RM-Bench, how elaborate the chosen and the rejected response are, from 0 to 2."""
    where: str = field(default="", compare=False)
    """The file and the line or row that the pair came from."""


def _tidy(message: Message) -> Message:
    content, reasoning = _without_stray_space(message.content), _without_stray_space(message.reasoning)
    return Message(message.role, content, reasoning, message.finished, message.other_fields)


def _without_stray_space(text: str) -> str:
    if len(text) - len(shorter := text.rstrip()) <= STRAY_SPACE:
        text = shorter
    if len(text) - len(shorter := text.lstrip()) <= STRAY_SPACE:
        text = shorter
    return text


def _check(texts: list[str]) -> None:
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        raise UserError(f"a sample has {size:,} characters, and the limit is {MAX_CHARACTERS:,}")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"the text holds half of a character: the unpaired surrogate {error.object[error.start]!r} is not valid "
            "Unicode. Remove it"
        ) from None
