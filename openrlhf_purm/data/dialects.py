"""Parses text that was formatted with a chat template back into messages.

A dialect is one model family's set of role headers and special tokens. Only prompts are split into turns. A response is
never searched for headers, so a policy cannot forge a turn.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import STRAY_SPACE
from openrlhf_purm.data.writer import SLOT, Writer

MAX_PADDING = 64
"""The most end and pad tokens that are stripped from the end of a response given as text. A policy can also write these
tokens as text, so a longer run of them is kept in the response."""

_PROBES = (
    ("user",),
    ("system", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool", "tool"),
)
_OPEN_REASONING = re.compile(r"<[^<>/]*(think|thought)[^<>]*>\s*$")
_EMPTY_REASONING = re.compile(r"^(<think>\s*)?</think>\s*")


@dataclass(frozen=True)
class Dialect:
    """How one family of models writes a conversation."""

    headers: Mapping[str, str]
    """Maps each text that opens a turn to that turn's role."""
    markers: tuple[str, ...] = ()
    """Start, end and pad tokens, which appear between turns and are not part of any message."""
    preamble: str = ""
    """A pattern for what the template writes before any system message."""
    first_role: str | None = None
    """The role of any text before the first header, in a template that opens without one."""
    start: str = ""
    """The prefix that the text before the first header must have."""
    endings: tuple[str, ...] = ()
    """Texts that can end a response, like a marker, but are also the start of a header."""

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> Self:
        """Infers the dialect of a tokenizer or processor by formatting a few test conversations with its template."""
        inner = getattr(tokenizer, "tokenizer", tokenizer)
        markers = {inner.bos_token, inner.eos_token, inner.pad_token} - {None}
        if not tokenizer.chat_template:
            return cls({}, tuple(markers))
        writer = Writer(tokenizer, for_policy=True)
        gaps: dict[str, str] = {}  # The role that follows each text which the template puts between two messages.
        for roles, thinking in product(_PROBES, ({}, {"enable_thinking": False})):
            found = writer.as_given([{"role": role, "content": SLOT} for role in roles], **thinking).split(SLOT)
            if len(found) == len(roles) + 1:
                for gap, role in zip(found, (*roles, "assistant"), strict=True):
                    gaps.setdefault(_OPEN_REASONING.sub("", gap), role)
        if len(gaps) < 2:
            return cls({}, tuple(markers))

        opening, to_answer, *_ = gaps
        exchange = [{"role": role, "content": SLOT} for role in ("user", "assistant")]
        closing = writer.as_given(exchange, add_generation_prompt=False).rpartition(SLOT)[2]
        added = {str(token) for token in inner.added_tokens_decoder.values() if str(token).strip()}
        ends = [token for token in inner.tokenize(closing) if token in added]
        markers |= {*ends[:1], *(token for token in ends if token not in to_answer)}
        if inner.bos_token and inner.bos_token in to_answer:  # It opens every turn, as part of its header.
            markers.discard(inner.bos_token)
        endings = markers & {gap.strip() for gap in gaps if gap != opening}  # GLM's turns end with the next header.
        markers -= endings

        headers: dict[str, str] = {}
        for gap, role in gaps.items():
            text = trim(gap, markers)  # A header in plain words counts only at the start of a line.
            headers.setdefault(f"\n{text}" if text[:1].isalnum() and f"\n{text}" in f"\n{gap}" else text, role)
        first_role = headers.pop("", None)
        # Tools or a different date change the template's opening text, so compare only its first five characters.
        start = "" if first_role else trim(opening, markers)[:5]
        return cls(headers, tuple(markers), first_role=first_role or "system", start=start, endings=tuple(endings))

    @cached_property
    def openers(self) -> list[str]:
        """The headers of the assistant's turns."""
        return [header for header, role in self.headers.items() if role == "assistant"]

    def turns(self, text: str) -> tuple[str, list[Message]]:
        """Returns the text before the first header, and the turns after it."""
        pattern = "|".join(map(re.escape, sorted(self.headers, key=len, reverse=True))) or "(?!)"
        before, *parts = re.split(f"({pattern})", "\n\n" + trim(text, self.markers))
        turns = zip(parts[::2], parts[1::2], strict=True)
        messages = [Message(self.headers[header], trim(content, self.markers)) for header, content in turns]
        return trim(before, self.markers), messages

    def last_response_start(self, text: str) -> int:
        """Returns the position just after the last assistant header."""
        return max(text.rindex(header) + len(header) for header in self.openers if header in text)

    def split(self, text: str) -> list[Message]:
        """Returns the turns of `text`, or an empty list if it does not begin as this dialect does."""
        before, messages = self.turns(text)
        if before:
            if not (self.first_role and before.startswith(self.start)):
                return []
            messages.insert(0, Message(self.first_role, before))
        if messages and messages[0].role == "system":
            content = re.sub(f"^{self.preamble}", "", messages[0].content).strip()
            messages[:1] = [Message("system", content)] if content else []
        return messages


def _tagged(header: str, *markers: str, preamble: str = "", **names: str) -> Dialect:
    roles = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"} | names
    return Dialect({header.format(name): role for name, role in roles.items()}, markers, preamble=preamble)


KNOWN = (
    _tagged("<|im_start|>{}", "<|im_end|>", "<|endoftext|>"),
    _tagged(
        "<|start_header_id|>{}<|end_header_id|>",
        *("<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|finetune_right_pad_id|>"),
        preamble=r"Cutting Knowledge Date: .*\nToday Date: .*",
        ipython="tool",
    ),
    _tagged("<start_of_turn>{}", "<bos>", "<end_of_turn>", "<eos>", "<pad>", model="assistant"),
    _tagged("<|{}|>", "<s>", "<|end|>", "</s>", "<|endoftext|>"),
    Dialect({"[INST]": "user", "[/INST]": "assistant"}, ("<s>", "</s>", "<unk>")),
    # Nemotron's. HelpSteer2 leaves out the first header, and a response may end with the start of the next.
    Dialect(
        {"<extra_id_0>System": "system", "<extra_id_1>User": "user", "<extra_id_1>Assistant": "assistant"},
        endings=("<extra_id_1>",),
        first_role="user",
    ),
    Dialect({"\n\nHuman:": "user", "\n\nAssistant:": "assistant"}),
    Dialect({"\nSystem:": "system", "\nUser:": "user", "\nHuman:": "user", "\nAssistant:": "assistant"}),
)


def trim(text: str, markers: Iterable[str]) -> str:
    """Strips white space and markers from both ends, in time proportional to the amount stripped."""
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


def without_ending(response: str, markers: Iterable[str]) -> str:
    """Strips end and pad tokens from the end of a response. White space that the policy wrote before them is kept."""
    markers, end = tuple(markers), len(response)
    for _ in range(MAX_PADDING + 1):
        stop = end - min(STRAY_SPACE, end - len(response[:end].rstrip()))
        marker = next((marker for marker in markers if response.endswith(marker, 0, stop)), None)
        if not marker:
            return response[:end]
        end = stop - len(marker)
    return response


def find_dialect(text: str, dialects: Sequence[Dialect] = KNOWN) -> tuple[Dialect | None, list[Message]]:
    """Returns the first dialect that parses `text` as a conversation, and its turns. Plain text gives (None, [])."""
    for dialect in dialects:
        messages = dialect.split(text) if any(map(text.__contains__, dialect.openers)) else []
        if any(message.role == "assistant" for message in messages[1:]):
            return dialect, messages
    return None, []


def take_opening(messages: list[Message], text: str) -> str:
    """Removes a final assistant turn from `messages`, and returns its text, which is the start of the response."""
    if not messages or messages[-1].role != "assistant":
        return ""
    words = _EMPTY_REASONING.sub("", messages.pop().content)  # An empty block only switches reasoning off.
    return words and words + text[len(text.rstrip()) :]


def open_reasoning(prompt: str) -> str:
    """Returns the opening reasoning tag, such as <think>, that ends a prompt, if any. It is part of the response."""
    return match[0] if (match := _OPEN_REASONING.search(prompt[-64:])) else ""
