"""Turns a sample into token ids. Training, evaluation, serving and gold all use this code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from openrlhf_purm.data.chat_templates import NAMED
from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.writer import SLOT, Writer
from openrlhf_purm.errors import UserError, require

Tokens = list[int]

MIN_LEN = 16
PROMPT_SHARE = 7 / 8
"""The largest fraction of the length limit that a prompt may take. It does not depend on the response's length."""


@dataclass(frozen=True)
class Rendered:
    windows: list[Tokens]
    """The token sequences to score. There is one, unless the response is too long. Then the response is split into
    parts, and each window is the prompt followed by one part."""
    prompt_cut: int = 0
    """Tokens dropped from the middle of the prompt."""
    response_cut: int = 0
    """Tokens of the response that lie past the first window."""


class Renderer:
    def __init__(self, tokenizer: Any, max_len: int) -> None:
        require(max_len >= MIN_LEN, f"--data.max_len must be at least {MIN_LEN}")
        self.tokenizer, self.max_len = tokenizer, max_len
        self.max_prompt = int(PROMPT_SHARE * max_len)
        try:
            turns = Writer(tokenizer)([Message("user", "a"), Message("assistant", "b")] * 2, [])
        except UserError as error:
            cure = f"--data.tokenizer_chat_template takes Jinja text or one of: {', '.join(NAMED)}"
            raise UserError(f"{error}. {cure}") from None
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1
            and (token.special or token.content in turns)
            and "think" not in token.content
        ]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self.writer = Writer(tokenizer, self._defuse)

    def __call__(self, samples: Sequence[Sample]) -> list[Rendered]:
        return [
            Rendered([ids]) if len(ids) <= self.max_prompt else self._fit(sample, ids)
            for sample, ids in zip(samples, self._encode(list(map(self.text, samples))), strict=True)
        ]

    def text(self, sample: Sample) -> str:
        """The whole sample as the chat template writes it, before any cut."""
        return self._write(sample, sample.prompt, sample.turns)

    def prompt_lengths(self, samples: Sequence[Sample], rendered: Sequence[Rendered]) -> list[int]:
        """Returns the token position at which the response starts in each sample's first window."""
        prompts = self._encode([self._frame(sample)[0] for sample in samples])
        return [
            shared_length(self._cut(sample, prompt, item.prompt_cut), item.windows[0])
            for sample, prompt, item in zip(samples, prompts, rendered, strict=True)
        ]

    def _write(self, sample: Sample, prompt: Sequence[Message], turns: Sequence[Message]) -> str:
        try:
            return self.writer([*(prompt or [Message("user", "")]), *turns], sample.tools if sample.tools_json else [])
        except UserError as error:
            raise UserError(f"{error} ({sample})") from None

    def _frame(self, sample: Sample) -> tuple[str, str]:
        """The template's text before and after a response to this sample's prompt."""
        before, _, after = self._write(sample, sample.prompt, [Message("assistant", SLOT)]).rpartition(SLOT)
        return before, after

    def _encode(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _defuse(self, text: str) -> str:
        """Inserts a zero-width space into each control token in the text, so that it is tokenized as ordinary text."""
        return self._controls.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _fit(self, sample: Sample, ids: Tokens) -> Rendered:
        """Cuts a prompt that is over its share of the limit, then splits the response into windows."""
        before, after = self._encode(list(self._frame(sample)))
        start = shared_length(ids, before)
        end = len(ids) - shared_length(ids[start:][::-1], after[::-1])
        prompt, response, closing = ids[:start], ids[start:end], ids[end:]

        keep = min(self.max_prompt, self.max_len - len(after) - 1)
        # The response can change how a template writes the prompt's last few tokens, which must not change the cut.
        cut = max(0, len(before) - keep) if start > len(before) - keep // 2 else max(0, start - keep)
        prompt = self._cut(sample, prompt, cut)
        room = max(1, self.max_len - len(prompt) - len(closing))
        # The last window overlaps the previous one, so that every window has the full length.
        last = max(0, len(response) - room)
        windows = [prompt + response[offset : offset + room] + closing for offset in (*range(0, last, room), last)]
        return Rendered(windows, cut, last)

    def _cut(self, sample: Sample, prompt: Tokens, count: int) -> Tokens:
        """Removes `count` tokens from the middle of the prompt, keeping the instructions before and question after."""
        if not count:
            return prompt
        system = [message for message in sample.prompt[:1] if message.role in ("system", "developer")]
        opening = self._write(sample, [*system, Message("user", SLOT)], [Message("assistant", "")]).partition(SLOT)[0]
        head = min(len(self._encode([opening])[0]) + self.max_prompt // 4, self.max_prompt * 3 // 4)
        return prompt[:head] + prompt[head + count :]


def shared_length(first: Tokens, second: Tokens) -> int:
    """How many tokens two sequences share at their start."""
    return len(commonprefix([first, second]))
