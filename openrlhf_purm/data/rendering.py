"""The one path from a sample to token ids, for training, evaluation, serving and gold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from openrlhf_purm.data.sample import Message, Sample
from openrlhf_purm.errors import UserError

Tokens = list[int]

MIN_LEN = 16
_SLOT = "\0response\0"
_TEMPLATES = {path.stem: path for path in (Path(__file__).parent / "templates").glob("*.jinja")}
_FIXED_DAY = date(2024, 7, 26)  # Some templates write today's date, which would change every score overnight.


@dataclass(frozen=True)
class Rendered:
    windows: list[Tokens]
    """One sequence, unless the response is too long: then one for each part of it, each after the prompt."""
    prompt_cut: int = 0
    """Tokens dropped from the start of the prompt."""
    response_cut: int = 0
    """Tokens of the response that lie past the first window."""


def choose_template(tokenizer: Any, template: str | None) -> None:
    """Gives the tokenizer a chat template: a named one, Jinja text, its own, or else `transcript`."""
    template = template or tokenizer.chat_template or "transcript"
    if isinstance(template, str):
        tokenizer.chat_template = _TEMPLATES[template].read_text() if template in _TEMPLATES else template


def then(template: str, expression: str) -> str:
    """A chat template that writes `expression`, in which `text` is what `template` wrote."""
    return "{% set text %}" + template + "{% endset %}{{ " + expression + " }}"


def end_at_last_token(tokenizer: Any) -> None:
    """Drops white space after the final end-of-turn token, whose state says far more about the response."""
    tokenizer.chat_template = then(tokenizer.get_chat_template(), "text if add_generation_prompt else text.rstrip()")


class Renderer:
    """Writes the prompt with the tokenizer's chat template, and puts the response in whole.

    The template never sees the response, so it cannot drop a reasoning block from it.
    """

    def __init__(self, tokenizer: Any, max_len: int) -> None:
        if max_len < MIN_LEN:
            raise UserError(f"--data.max_len must be at least {MIN_LEN}")
        self.tokenizer = tokenizer
        self.max_len = max_len
        turns = "".join(self._write([Message("user", ""), Message("assistant", ""), Message("user", "")]))
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1
            and (token.special or (token.content in turns and "think" not in token.content))
        ]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def __call__(self, samples: Sequence[Sample]) -> list[Rendered]:
        frames = {prompt: self._frame(prompt) for prompt in {sample.prompt for sample in samples}}
        texts = [self._defuse(sample.response.strip()).join(frames[sample.prompt]) for sample in samples]
        return [
            Rendered([ids]) if len(ids) <= self.max_len else self._fit(ids, *frames[sample.prompt])
            for sample, ids in zip(samples, self._encode(texts), strict=True)
        ]

    def prompt_lengths(self, samples: Sequence[Sample], rendered: Sequence[Rendered]) -> list[int]:
        """Where the response starts in each first window."""
        prompts = self._encode([self._frame(sample.prompt)[0] for sample in samples])
        lengths = []
        for prompt, item in zip(prompts, rendered, strict=True):
            kept = self._cut(prompt, item.prompt_cut)
            lengths.append(shared_length(kept, item.windows[0]))
        return lengths

    def _cut(self, prompt: Tokens, count: int) -> Tokens:
        bos = int(prompt[:1] in ([self.tokenizer.bos_token_id], [self.tokenizer.cls_token_id]))
        return prompt[:bos] + prompt[bos + count :]

    def _encode(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _defuse(self, text: str) -> str:
        """Breaks each spelled-out control token with a zero-width space, so that it is read as text."""
        return self._controls.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _frame(self, prompt: Sequence[Message]) -> tuple[str, str]:
        return self._write([Message(role, self._defuse(content)) for role, content in prompt or [Message("user", "")]])

    def _write(self, prompt: list[Message]) -> tuple[str, str]:
        """The template's text before and after the response."""
        messages = [message._asdict() for message in (*prompt, Message("assistant", _SLOT))]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=_FIXED_DAY.strftime)
        except TemplateError as error:
            if len(prompt) > 1 and prompt[0].role == "system":  # Gemma, for one, has no such role.
                return self._write([Message("user", f"{prompt[0].content}\n\n{prompt[1].content}"), *prompt[2:]])
            raise UserError(f"the chat template refuses the conversation: {error}") from None
        before, slot, after = text.rpartition(_SLOT)
        if not slot:
            raise UserError(
                "the chat template does not write the response. "
                f"--data.tokenizer_chat_template takes Jinja text or one of: {', '.join(_TEMPLATES)}"
            )
        return before, after

    def _fit(self, ids: Tokens, before: str, after: str) -> Rendered:
        """Cuts the prompt from the left, down to a quarter of the limit, then splits the response into windows."""
        before_ids, after_ids = self._encode([before, after])
        start = shared_length(ids, before_ids)
        end = len(ids) - shared_length(ids[start:][::-1], after_ids[::-1])
        prompt, response, closing = ids[:start], ids[start:end], ids[end:]

        keep = min(len(prompt), max(self.max_len // 4, self.max_len - len(response) - len(closing)))
        cut = len(prompt) - keep
        prompt = self._cut(prompt, cut)
        room = max(1, self.max_len - len(prompt) - len(closing))
        # The last window overlaps the one before it, so that no window is a stub.
        last = max(0, len(response) - room)
        windows = [prompt + response[offset : offset + room] + closing for offset in (*range(0, last, room), last)]
        return Rendered(windows, cut, last)


def shared_length(first: Tokens, second: Tokens) -> int:
    """How many tokens two sequences share at their start."""
    return len(commonprefix([first, second]))
