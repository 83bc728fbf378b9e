"""Parses the policy's prompts and responses, with their chat template and special tokens, back into messages."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from openrlhf_purm.data.dialects import KNOWN, Dialect, find_dialect, take_opening, trim, without_ending
from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError


class QueryParser:
    """Parses text by trying the chat formats of the given tokenizers first, and then the well-known formats."""

    def __init__(self, tokenizers: Sequence[Any] = (), input_template: str | None = None) -> None:
        own = list(map(Dialect.of_tokenizer, tokenizers))
        padding = {marker for dialect in own for marker in dialect.markers} | {"[PAD]"}
        self.markers = tuple(padding.union(*(dialect.markers for dialect in KNOWN)))
        self.endings = tuple(ending for dialect in (*own, *KNOWN) for ending in dialect.endings)
        self.own = len(own)
        self.dialects = [replace(dialect, markers=self.markers) for dialect in (*own, *KNOWN)]
        self.before, _, self.after = (input_template or "{}").format("\0").partition("\0")

    def read_prompt(self, prompt: str) -> tuple[list[Message], str]:
        """Returns the prompt's messages, and any text at its end that is the start of the response."""
        prompt = prompt.removeprefix(self.before).removesuffix(self.after)
        messages = find_dialect(prompt, self.dialects)[1] or [Message("user", trim(prompt, self.markers))]
        return messages, take_opening(messages, prompt)

    def read_feedback(self, text: str) -> tuple[list[Message], str]:
        """Like `read_prompt`, for the feedback that an agent's environment gives between two of the policy's turns.

        Text without role headers is treated as a tool result.
        """
        readings = [
            (before, messages)
            for number, (before, messages) in enumerate(dialect.turns(text) for dialect in self.dialects)
            if messages and (number < self.own or messages[-1].role == "assistant")
        ]
        before, messages = min(readings, key=lambda one: bool(one[0]), default=(trim(text, self.markers), []))
        opening = take_opening(messages, text)
        return [Message("tool", before)] * bool(before) + messages, opening

    def from_parts(self, prompt: str, response: str) -> Sample:
        messages, opening = self.read_prompt(prompt)
        return Sample(messages, opening + without_ending(response, self.markers + self.endings))

    def from_query(self, query: str, prompt: str | None) -> Sample:
        """Parses an OpenRLHF query, which is the decoded prompt, possibly truncated on the left, and then the
        response."""
        if prompt is not None:
            return self.from_parts(prompt, self._after_prompt(query, prompt))
        messages = find_dialect(query, self.dialects)[1]
        if sum(message.role == "assistant" for message in messages) > 1:
            raise UserError("the query has several turns, so `prompts` must say where its response starts")
        return self.from_text(query)

    def from_text(self, text: str) -> Sample:
        """Parses a conversation whose last turn is the response. Text in no known format gets an empty prompt."""
        dialect, messages = find_dialect(text, self.dialects)
        if messages and messages[-1].role != "assistant" and messages[-1].content:
            raise UserError(
                "the text does not end with the assistant's turn, so its response cannot be found. Send a "
                "conversation that ends with the response"
            )
        start = dialect.last_response_start(text) if dialect else 0
        return self.from_parts(text[:start], text[start:])

    def _after_prompt(self, query: str, prompt: str) -> str:
        if query.startswith(prompt):
            return query[len(prompt) :]
        # Decoding can change white space and Unicode forms, and truncation can split a character. Ignore those
        # differences when matching the prompt.
        query = trim(query + ".", self.markers)[:-1]
        wanted = _skeleton(trim(prompt + ".", self.markers)[:-1])
        remaining = _overlap(wanted, _skeleton(query)[: len(wanted)])
        if remaining < min(len(wanted), 8):
            raise UserError(f"the query {query[:60]!r} does not continue its prompt {prompt[-60:]!r}")
        position = 0
        while remaining > 0:
            remaining -= len(_skeleton(query[position]))
            position += 1
        return query[position:].removeprefix(prompt[len(prompt.rstrip()) :])  # The prompt's own trailing white space.


def _skeleton(text: str) -> str:
    return re.sub(r"[\s\ufffd]+", "", unicodedata.normalize("NFKD", text))


def _overlap(left: str, right: str) -> int:
    """Returns the length of the longest suffix of `left` that is a prefix of `right` (Knuth–Morris–Pratt)."""
    text = f"{right} {left}"  # `_skeleton` has removed all spaces, so a space is a safe separator.
    borders = [0] * len(text)
    for position in range(1, len(text)):
        size = borders[position - 1]
        while size and text[position] != text[size]:
            size = borders[size - 1]
        borders[position] = size + (text[position] == text[size])
    return borders[-1]
