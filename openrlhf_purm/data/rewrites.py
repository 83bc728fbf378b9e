"""Rewrites that keep a conversation's content but fit it to a chat template that would reject or drop parts of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from openrlhf_purm.data.messages import parsed, to_json

Fields = dict[str, Any]


class Conversation(NamedTuple):
    """The arguments of `apply_chat_template`."""

    messages: list[Fields]
    tools: list[Fields]


Rewrite = Callable[[Conversation], Conversation]


def _each_message(change: Callable[[Fields], Fields]) -> Rewrite:
    return lambda conversation: Conversation(list(map(change, conversation.messages)), conversation.tools)


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Fields, name: str) -> Fields:
    return {key: value for key, value in message.items() if key != name}


def _with_arguments(message: Fields, change: Callable[[Any], Any]) -> Fields:
    if "tool_calls" not in message:
        return message
    calls = [
        {"type": "function", **call, "function": call["function"] | {"arguments": change(arguments)}}
        for call in message["tool_calls"]
        for arguments in [call["function"].get("arguments", {})]
    ]
    return message | {"tool_calls": calls}


@_each_message
def arguments_as_objects(message: Fields) -> Fields:
    """OpenAI's API gives a call's arguments as JSON text, and most templates want them parsed."""
    return _with_arguments(message, parsed)


@_each_message
def arguments_as_text(message: Fields) -> Fields:
    return _with_arguments(message, lambda arguments: arguments if isinstance(arguments, str) else to_json(arguments))


def wrap_tools(conversation: Conversation) -> Conversation:
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in conversation.tools]
    return Conversation(conversation.messages, tools)


@_each_message
def reasoning_in_content(message: Fields) -> Fields:
    if "reasoning_content" not in message:
        return message
    content = _joined(f"<think>\n{message['reasoning_content']}\n</think>", message["content"])
    return _without(message, "reasoning_content") | {"content": content}


def tools_in_system_message(conversation: Conversation) -> Conversation:
    messages, tools = conversation
    if not tools:
        return conversation
    first, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
    listing = "\n".join(["<tools>", *map(to_json, tools), "</tools>"])
    return Conversation([first | {"content": _joined(first["content"], listing)}, *rest], [])


@_each_message
def calls_in_content(message: Fields) -> Fields:
    calls = _with_arguments(message, parsed).get("tool_calls", [])
    texts = (f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in calls)
    return _without(message, "tool_calls") | {"content": _joined(message["content"], *texts)}


@_each_message
def results_as_user(message: Fields) -> Fields:
    content = f"<tool_response>\n{message['content']}\n</tool_response>"
    return message | {"role": "user", "content": content} if message["role"] == "tool" else message


@_each_message
def only_usual_roles(message: Fields) -> Fields:
    if (role := message["role"]) in ("system", "user", "assistant", "tool"):
        return message
    return message | ({"role": "system"} if role == "developer" else {"role": "user", "content": _signed(message)})


def system_in_user_message(conversation: Conversation) -> Conversation:
    messages: list[Fields] = []
    for message in reversed(conversation.messages):
        if message["role"] != "system":
            messages.append(message)
        elif messages and messages[-1]["role"] == "user":
            messages[-1] = messages[-1] | {"content": _joined(message["content"], messages[-1]["content"])}
        else:
            messages.append(message | {"role": "user"})
    return Conversation(messages[::-1], conversation.tools)


def take_turns(conversation: Conversation) -> Conversation:
    """Merges consecutive messages with the same role, and adds an empty user turn if the assistant speaks first."""
    messages: list[Fields] = []
    for message in conversation.messages:
        previous = messages[-1] if messages else {"role": None}
        if previous["role"] == message["role"] != "tool":
            messages[-1] = previous | message | {"content": _joined(previous["content"], message["content"])}
            continue
        if message["role"] == "assistant" and all(earlier["role"] == "system" for earlier in messages):
            messages.append({"role": "user", "content": ""})
        messages.append(message)
    return Conversation(messages, conversation.tools)


def one_exchange(conversation: Conversation) -> Conversation:
    """Merges everything before the last response into one user message."""
    messages = conversation.messages
    end = len(messages) - (messages[-1]["role"] == "assistant")
    if end < 2:
        return conversation
    earlier = {"role": "user", "content": _joined(*map(_signed, messages[:end]))}
    return Conversation([earlier, *messages[end:]], conversation.tools)


def _signed(message: Fields) -> str:
    return f"{message['role'].capitalize()}: {message['content']}"


REWRITES: tuple[Rewrite, ...] = (
    arguments_as_objects,
    arguments_as_text,
    wrap_tools,
    reasoning_in_content,
    tools_in_system_message,
    calls_in_content,
    results_as_user,
    only_usual_roles,
    system_in_user_message,
    take_turns,
    one_exchange,
)
"""The rewrites in the order in which they are applied. Earlier ones change less, so they are preferred."""
