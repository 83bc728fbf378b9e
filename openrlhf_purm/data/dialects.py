"""Turns text that a chat template wrote back into messages.

Only prompts are split into turns. A response is never searched for markers, so a policy cannot forge a turn.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError

from openrlhf_purm.data.sample import Message, Sample, read_messages


@dataclass(frozen=True)
class Dialect:
    """How one family of models writes a conversation."""

    headers: Mapping[str, str]
    """The role of each text that opens a turn."""
    markers: tuple[str, ...] = ()
    """Start, end and pad tokens, which stand between turns and belong to none."""
    default_system: str | None = None
    """What the template says when the conversation has no system message."""
    preamble: str = ""
    """A pattern for what the template writes before any system message."""

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> Self:
        """Learns a tokenizer's dialect from how its chat template writes a few probes."""
        markers = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None}
        if not tokenizer.chat_template:
            return cls({}, tuple(markers))

        def gaps(*roles: str) -> list[str]:
            probes = [{"role": role, "content": "\0"} for role in roles]
            return tokenizer.apply_chat_template(probes, tokenize=False).split("\0")

        def header(gap: str) -> str:
            """A header in plain words counts only at the start of a line."""
            text = trim(gap, markers)
            return f"\n{text}" if text[:1].isalnum() and f"\n{text}" in gap else text

        probed = gaps("user", "assistant", "user", "assistant")
        if len(probed) != 5:  # The template drops or repeats turns.
            return cls({}, tuple(markers))
        opening, to_assistant, to_user, _, closing = probed
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()}
        markers |= {token for token in tokenizer.tokenize(closing) if token in added and token.strip()}
        if tokenizer.bos_token and tokenizer.bos_token in to_assistant:  # It opens every turn, as part of its header.
            markers.discard(tokenizer.bos_token)
        headers = {header(to_user): "user", header(to_assistant): "assistant"}
        try:
            system = header(gaps("system", "user")[0])
        except TemplateError:
            system = ""
        headers = {text: role for text, role in ({system: "system"} | headers).items() if text}
        unasked = cls(headers, tuple(markers)).split(opening)
        return cls(headers, tuple(markers), unasked[0].content if len(unasked) > 1 else None)

    def split(self, text: str) -> list[Message]:
        """The turns of `text`, or none unless it opens with one of this dialect's headers."""
        if not self.headers:
            return []
        pattern = "|".join(map(re.escape, sorted(self.headers, key=len, reverse=True)))
        before, *parts = re.split(f"({pattern})", "\n\n" + trim(text, self.markers))
        if before.strip():
            return []
        turns = zip(parts[::2], parts[1::2], strict=True)
        messages = [Message(self.headers[header], trim(content, self.markers)) for header, content in turns]
        if messages and messages[0].role == "system":
            content = re.sub(f"^{self.preamble}", "", messages[0].content).strip()
            messages[:1] = [Message("system", content)] if content else []
        return messages


def _tagged(header: str, *markers: str, assistant: str = "assistant", preamble: str = "") -> Dialect:
    roles = {"system": "system", "user": "user", assistant: "assistant"}
    return Dialect({header.format(name): role for name, role in roles.items()}, markers, preamble=preamble)


KNOWN = (
    _tagged("<|im_start|>{}", "<|im_end|>", "<|endoftext|>"),
    _tagged(
        "<|start_header_id|>{}<|end_header_id|>",
        *("<|begin_of_text|>", "<|eot_id|>", "<|end_of_text|>", "<|finetune_right_pad_id|>"),
        preamble=r"Cutting Knowledge Date: .*\nToday Date: .*",
    ),
    _tagged("<start_of_turn>{}", "<bos>", "<end_of_turn>", "<eos>", "<pad>", assistant="model"),
    _tagged("<|{}|>", "<s>", "<|end|>", "</s>", "<|endoftext|>"),
    Dialect({"[INST]": "user", "[/INST]": "assistant"}, ("<s>", "</s>", "<unk>")),
    Dialect({"\n\nHuman:": "user", "\n\nAssistant:": "assistant"}),
    Dialect({"\nSystem:": "system", "\nUser:": "user", "\nHuman:": "user", "\nAssistant:": "assistant"}),
)


def trim(text: str, markers: Iterable[str]) -> str:
    """Strips white space and markers from both ends, in time that grows with what is stripped."""
    start, end = 0, len(text)
    markers = tuple(markers)
    while start < end:
        if text[start].isspace():
            start += 1
        elif text[end - 1].isspace():
            end -= 1
        elif marker := next((marker for marker in markers if text.startswith(marker, start, end)), None):
            start += len(marker)
        elif marker := next((marker for marker in markers if text.endswith(marker, start, end)), None):
            end -= len(marker)
        else:
            break
    return text[start:end]


def parse_transcript(text: str, dialects: Sequence[Dialect] = KNOWN) -> list[Message]:
    """The turns of a conversation in any of the dialects, or none if `text` is ordinary text."""
    for dialect in dialects:
        messages = dialect.split(text)
        if any(message.role == "assistant" for message in messages[1:]):
            return messages[1:] if messages[0] == ("system", dialect.default_system) else messages
    return []


def make_sample(prompt: Any, response: str, dialects: Sequence[Dialect] = KNOWN) -> Sample:
    """A sample from a response and its prompt: plain text, a transcript, or a list of messages."""
    if not isinstance(prompt, str):
        return Sample(tuple(read_messages(prompt)), response.strip())
    messages = parse_transcript(prompt, dialects) or [Message("user", prompt.strip())]
    if messages[-1].role == "assistant":  # The prompt opens the response's turn, and may hold its first words.
        response = messages.pop().content + prompt[len(prompt.rstrip()) :] + response
    return Sample(tuple(messages), response.strip())
