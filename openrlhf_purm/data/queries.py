"""Turns what a policy wrote, in its own template and special tokens, back into a sample."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from openrlhf_purm.data.dialects import KNOWN, Dialect, make_sample, parse_transcript, trim
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError


class QueryParser:
    """Reads the dialects of the given tokenizers, then the well-known ones."""

    def __init__(self, tokenizers: Sequence[Any] = (), input_template: str | None = None) -> None:
        dialects = [*map(Dialect.of_tokenizer, tokenizers), *KNOWN]
        self.markers = tuple({marker for dialect in dialects for marker in dialect.markers} | {"[PAD]"})
        self.dialects = [replace(dialect, markers=self.markers) for dialect in dialects]
        self.before, _, self.after = (input_template or "{}").format("\0").partition("\0")

    def from_parts(self, prompt: str, response: str) -> Sample:
        prompt = prompt.removeprefix(self.before).removesuffix(self.after)
        if not parse_transcript(prompt, self.dialects):
            prompt = trim(prompt, self.markers)
        # Only the end is trimmed: a marker with text after it is part of the response.
        return make_sample(prompt, trim("." + response, self.markers)[1:], self.dialects)

    def from_query(self, query: str, prompt: str | None) -> Sample:
        """A sample from OpenRLHF's query: the decoded prompt, perhaps cut from the left, then the response."""
        if prompt is not None:
            return self.from_parts(prompt, self._after_prompt(query, prompt))
        messages = parse_transcript(query, self.dialects)
        if sum(message.role == "assistant" for message in messages) > 1 or (messages and messages[-1].role == "user"):
            raise UserError("the query has several turns, so `prompts` must say where its response starts")
        return Sample.from_messages(messages) if messages else self.from_parts("", query)

    def _after_prompt(self, query: str, prompt: str) -> str:
        if query.startswith(prompt):
            return query[len(prompt) :]
        # Decoding changes spaces and Unicode forms, and a cut can split a character, so compare what is left.
        query = trim(query + ".", self.markers)[:-1]
        wanted = _skeleton(trim(prompt + ".", self.markers)[:-1])
        remaining = _overlap(wanted, _skeleton(query)[: len(wanted)])
        if remaining < min(len(wanted), 8):
            raise UserError(f"the query {query[:60]!r} does not continue its prompt {prompt[-60:]!r}")
        position = 0
        while remaining > 0:
            remaining -= len(_skeleton(query[position]))
            position += 1
        return query[position:]


def _skeleton(text: str) -> str:
    return re.sub(r"[\s\ufffd]+", "", unicodedata.normalize("NFKD", text))


def _overlap(left: str, right: str) -> int:
    """The length of the longest end of `left` that starts `right` (Knuth–Morris–Pratt)."""
    text = f"{right} {left}"  # Skeletons hold no spaces.
    borders = [0] * len(text)
    for position in range(1, len(text)):
        size = borders[position - 1]
        while size and text[position] != text[size]:
            size = borders[size - 1]
        borders[position] = size + (text[position] == text[size])
    return borders[-1]
