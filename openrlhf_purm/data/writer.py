"""Formats a conversation with a chat template, making sure that none of its text is lost.

Templates silently drop what they do not expect. So each new conversation structure is first formatted with a unique
marker in place of every text. If an essential marker is missing from the result, rewrites are applied to the
conversation until none is missing.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

from openrlhf_purm.data.messages import REASONING_FIELDS, Message, parsed
from openrlhf_purm.data.rewrites import REWRITES, Conversation, Fields, Rewrite
from openrlhf_purm.data.sample import STRAY_SPACE
from openrlhf_purm.errors import UserError, first_line

log = logging.getLogger(__name__)

CUT_OFF = " [cut off]"
"""Appended to a truncated message. The alternative, leaving out the end-of-turn token, would make the head read the
hidden state of an arbitrary last token, which it was never trained on."""

SLOT = "Zq0slot0qZ"
"""A placeholder for finding what a template writes around a text. No template changes or escapes letters and digits."""

_DATE_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdDeFHIjmMpSTyYzZ"]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({code!r}, {date(2024, 7, 26).strftime(code)!r})" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)
"""Some templates write today's date, which would change every score overnight. This gives them a fixed day. It is a
macro because newer releases of transformers pass no Python function to a template."""
_STRUCTURE = ("role", "type", "required")
"""Fields whose values control a template's logic, so they are not replaced with markers."""
_ESSENTIAL = (
    ("messages", "content"),
    ("messages", "reasoning_content"),
    ("messages", "tool_calls", "name"),
    ("tools", "name"),
    ("tools", "description"),
)
_SHORT_SPACE = re.compile(rf"(?<!\s)\s{{1,{STRAY_SPACE}}}(?!\s)")
_NUMBERED_SLOT = re.compile(r"(<think>\s*</think>\s*)?\x00(\d+)\x00")


class Unwritable(Exception):
    """The template refuses this form of the conversation."""


class Mark(NamedTuple):
    text: str
    field: str
    essential: bool
    """Whether the template must output this text. Losing a name, an id or a detail of a tool's schema is only
    logged."""


class Writer:
    """Formats conversations with a tokenizer's chat template. `defuse` is first applied to every text.

    With `for_policy`, the text ends by opening the assistant's turn. The template then also handles the date and the
    reasoning of earlier turns in its own way, as it will when the policy is deployed.
    """

    def __init__(self, tokenizer: Any, defuse: Callable[[str], str] = str, for_policy: bool = False) -> None:
        self.tokenizer, self.defuse, self.for_policy = tokenizer, defuse, for_policy
        self.unwritten: set[str] = set()
        """The fields that the template has left out so far."""
        self._forms = lru_cache(4096)(self._find_forms)
        self._in_parts = False
        exchange = [{"role": role, "content": SLOT} for role in ("user", "assistant")]
        # The templates of some multimodal models read content only if it is a list of parts.
        self._in_parts = self.as_given(exchange[: 1 if for_policy else 2]).count(SLOT) < (1 if for_policy else 2)

    def __call__(self, messages: Sequence[Message], tools: list[Fields]) -> str:
        conversation = Conversation(list(map(_as_fields, messages)), tools)
        shape = json.dumps(_marked(conversation)[0])
        refusals: list[str] = []
        # The first form nearly always works. It can fail only if the template inspects the actual texts.
        for count in range(1, len(REWRITES)):
            forms, refusal = self._forms(shape, count)
            if len(forms) < count:
                refusals.append(refusal)
                break
            try:
                return self._write(_rewritten(conversation, forms[-1]))
            except Unwritable as error:
                refusals.append(str(error))
        raise UserError(f"the chat template cannot write this conversation: {refusals[0]}")

    def as_given(self, messages: list[Fields], **settings: Any) -> str:
        """Applies the template to the messages without any rewrite. Returns "" if the template rejects them."""
        try:
            return self._apply(Conversation(messages, []), **settings)
        except Unwritable:
            return ""

    def _find_forms(self, shape: str, count: int) -> tuple[list[tuple[Rewrite, ...]], str]:
        """Returns the `count` least invasive sets of rewrites that lose no text, and the first failure's reason."""
        conversation, marks = _marked(Conversation(*json.loads(shape)))
        needed = [m for m in marks if m.essential and not (self.for_policy and m.field == "reasoning_content")]
        forms, refusal = [], ""
        for rewrites, form in _all_forms(conversation, REWRITES):
            try:
                text = self._write(form)
            except Unwritable as error:
                refusal = refusal or str(error)
                continue
            if lost := [mark for mark in needed if mark.text not in text]:
                refusal = refusal or f"it leaves out a message's `{lost[0].field}`"
                continue
            forms.append(rewrites)
            if len(forms) == count:
                self._report({mark.field for mark in marks if mark.text not in text})
                break
        return forms, refusal

    def _report(self, fields: set[str]) -> None:
        if new := sorted(fields - self.unwritten):
            self.unwritten |= fields
            reader = "policy" if self.for_policy else "reward model"
            log.info(f"the {reader} does not read `{'`, `'.join(new)}`: its chat template leaves such fields out")

    def _write(self, conversation: Conversation) -> str:
        """Applies the template. If it strips reasoning or padding from an assistant message, the full text is
        restored."""
        conversation = Conversation(*_map_texts(conversation, self.defuse))
        text = self._apply(conversation)
        said = [message["content"] for message in conversation.messages if message["role"] == "assistant"]
        if self.for_policy or _in_order(said, text) or _in_order(map(_squeezed, said), _squeezed(text)):
            return text
        messages = conversation.messages
        slots = [
            message | {"content": f"\0{index}\0"} if message["role"] == "assistant" and message["content"] else message
            for index, message in enumerate(messages)
        ]

        def fill(slot: re.Match[str]) -> str:
            content = messages[int(slot[2])]["content"]
            return content if "</think>" in content else (slot[1] or "") + content

        return _NUMBERED_SLOT.sub(fill, self._apply(Conversation(slots, conversation.tools)))

    def _apply(self, conversation: Conversation, **settings: Any) -> str:
        messages = []
        for message in conversation.messages:
            if "reasoning_content" in message:  # Each family of templates has its own name for it.
                message = message | dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
            if self._in_parts:
                message = message | {"content": [{"type": "text", "text": message["content"]}]}
            messages.append(message)
        try:
            tools = conversation.tools or None
            usual = {"add_generation_prompt": True} if self.for_policy else {"chat_template": self._undated(tools)}
            return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **usual | settings)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unwritable(first_line(error)) from error

    def _undated(self, tools: list[Fields] | None) -> str:
        template = self.tokenizer.get_chat_template(tools=tools)
        return _FIXED_CLOCK * ("strftime_now" in template) + template


def _as_fields(message: Message) -> Fields:
    return (
        message if message.finished else message._replace(content=message.content + CUT_OFF, finished=True)
    ).as_dict()


def _rewritten(conversation: Conversation, rewrites: Sequence[Rewrite]) -> Conversation:
    for rewrite in rewrites:
        conversation = rewrite(conversation)
    return conversation


def _all_forms(
    conversation: Conversation, rewrites: Sequence[Rewrite]
) -> Iterator[tuple[tuple[Rewrite, ...], Conversation]]:
    """Yields the conversation under each subset of the rewrites. Subsets without the last rewrite come first."""
    if not rewrites:
        yield (), conversation
        return
    yield from _all_forms(conversation, rewrites[:-1])
    for earlier, form in _all_forms(conversation, rewrites[:-1]):
        if (changed := rewrites[-1](form)) != form:
            yield (*earlier, rewrites[-1]), changed


def _marked(conversation: Conversation) -> tuple[Conversation, list[Mark]]:
    """The conversation with a mark in place of each text and each argument."""
    marks: list[Mark] = []

    def mark(value: Any, path: tuple[str, ...]) -> Any:
        field, argument = path[-1], "arguments" in path and path[0] == "messages"
        if isinstance(value, dict):
            return {key: mark(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [mark(inner, path) for inner in value]
        if field == "arguments" and isinstance(value, str) and isinstance(parsed(value), dict):
            return json.dumps(mark(parsed(value), path))
        if not argument and (field in _STRUCTURE or not isinstance(value, str) or not value):
            return value
        essential = argument or tuple(name for name in path if name != "function") in _ESSENTIAL
        marks.append(Mark(f"Zq{len(marks):05}qZ", field, essential))  # Mistral wants ids of nine letters and digits.
        return marks[-1].text

    return Conversation(mark(conversation.messages, ("messages",)), mark(conversation.tools, ("tools",))), marks


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_texts(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _squeezed(text: str) -> str:
    """Removes short runs of white space before comparing, because a template may reformat a reasoning block."""
    return _SHORT_SPACE.sub("", text)


def _in_order(parts: Iterable[str], text: str) -> bool:
    position = 0
    for part in parts:
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return True
