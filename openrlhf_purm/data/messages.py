"""One message of a conversation, and parsers for the common message formats."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from openrlhf_purm.errors import UserError, require

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
"""The roles that ShareGPT and ms-swift use for turns whose whole content is a tool call."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_BODY_FIELDS = {"content", "value", "tool_calls", "function_call", "refusal", *REASONING_FIELDS}
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_CUT_OFF = ("length", "max_tokens")


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    finished: bool = True
    """False if a limit on tokens cut the message off."""
    other_fields: str = ""
    """The tool calls, name and other fields, unchanged. They are stored as JSON text so that a message is hashable."""

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.as_dict().get("tool_calls", [])

    def as_dict(self) -> dict[str, Any]:
        """Returns the message in the form that chat templates and OpenAI's API take. `read_messages` parses it back."""
        fields: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if not self.finished:
            fields["finish_reason"] = "length"
        return fields | json.loads(self.other_fields) if self.other_fields else fields


def read_messages(value: Any) -> list[Message]:
    """Parses one message or a list of messages in OpenAI's, Anthropic's or ShareGPT's format."""
    items = value if isinstance(value, list | tuple) and not isinstance(value, Message) else [value]
    return [message for item in items for message in _read(item)]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Parses tool definitions from a list, or from JSON text that holds one."""
    tools = parsed(value or [])
    tools = [parsed(tool) for tool in (tools if isinstance(tools, list | tuple) else [tools])]
    require(
        all(isinstance(tool, Mapping) for tool in tools),
        f"`tools` must be a list of tool definitions in JSON, but it is {value!r:.80}",
    )
    return tools


def is_finished(finished: Any, finish_reason: Any) -> bool:
    """Whether a response ended on its own, given `finished` and vLLM's or OpenAI's `finish_reason` (or None)."""
    answer = "true" if finished in (None, "") else str(finished).strip().lower()
    require(answer in ("true", "false", "1", "0"), f"`finished` must be true or false, not {finished!r:.40}")
    return answer in ("true", "1") and finish_reason not in _CUT_OFF


def parsed(value: Any) -> Any:
    """Parses a string of valid JSON. Any other value is returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def has_text(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(map(has_text, inner))


def _read(item: Any) -> Iterator[Message]:
    if isinstance(item, Message):
        yield item
        return
    fields = {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    role = _take(fields, "role", "from")
    if not isinstance(role, str) or not _BODY_FIELDS & {*item}:
        raise UserError(f"expected text, or messages with a `role` and text `content`, but found {item!r:.80}")
    role = _ROLES.get(role.lower(), role.lower())
    content = _take(fields, "content", "value")
    calls = _calls(fields.pop("tool_calls", [])) + _calls(fields.pop("function_call", []))
    if role in _CALLING_ROLES:
        role = "assistant"
        if isinstance(parsed(content), Mapping | list):
            content, calls = "", calls + _calls(content)
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = to_json(content)

    # Some servers give the same reasoning under two names.
    texts, thoughts = [], list(dict.fromkeys(_text(fields.pop(name)) for name in REASONING_FIELDS if name in fields))
    results: list[Message] = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        part = {k: v for k, v in part.items() if v is not None} if isinstance(part, Mapping) else {"text": part}
        kind = part.pop("type", None)
        if kind == "tool_use":
            function = {"name": part.pop("name", ""), "arguments": part.pop("input", {})}
            calls.append({"type": "function", "function": function} | ({"id": part.pop("id")} if "id" in part else {}))
        elif kind == "tool_result":
            call = part.pop("tool_use_id", None)
            results += _read({"role": "tool", "content": part.pop("content", ""), "tool_call_id": call})
        elif kind in ("thinking", "reasoning"):
            thoughts.append(_text(_take(part, kind, "text", "value")))
        else:
            require(
                kind in _TEXT_PARTS, f"a message has a part of type `{kind}`, and reward models here read only text"
            )
            texts.append(_text(_take(part, "text", "value", "content", "refusal")))
        fields = part | fields
    texts.append(_text(fields.pop("refusal", "")))
    finished = is_finished(fields.pop("finished", None), fields.pop("finish_reason", None))
    others = {"tool_calls": calls} if calls else {}
    others |= {name: value for name, value in fields.items() if has_text(value)}
    yield from results
    if any(texts) or others or thoughts or not results:
        yield Message(
            role, "".join(texts), "\n\n".join(filter(None, thoughts)), finished, to_json(others) if others else ""
        )


def _take(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _text(value: Any) -> str:
    require(isinstance(value, str | int | float), f"expected text in a message, but found {value!r:.80}")
    return str(value)


def _are_parts(content: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url")
    return isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") in kinds for p in content)


def _calls(value: Any) -> list[dict[str, Any]]:
    """Parses tool calls. A bare name with arguments is wrapped in OpenAI's format, and other calls are unchanged."""
    calls = parsed(value or [])
    calls = [parsed(call) for call in (calls if isinstance(calls, list) else [calls])]
    require(
        all(isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls),
        f"a tool call must be an object with a `name` and `arguments`, but found {value!r:.80}",
    )
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]
