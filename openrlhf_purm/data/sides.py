"""Builds samples from a row's cells, by finding the prompt and the start of each response (each "side" of a pair)."""

import re
from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from openrlhf_purm.data.dialects import find_dialect, take_opening, without_ending
from openrlhf_purm.data.files import Row
from openrlhf_purm.data.messages import Message, has_text, is_finished, read_messages
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import require

PROMPT_COLUMNS = (
    "prompt",
    "conversations",
    "messages",
    "context_messages",
    "question",
    "instruction",
    "input",
    "query",
    "problem",
    "context",
)
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")


def make_sample(prompt: Any, response: Any, tools: Any = None, finished: bool = True) -> Sample:
    """Builds a sample. The prompt is plain text, a transcript or messages, and the response is text or messages."""
    if not isinstance(prompt, str):
        return Sample(prompt, response, tools, finished)
    dialect, messages = find_dialect(prompt)
    opening = take_opening(messages, prompt)
    if dialect and isinstance(response, str):
        response = opening + without_ending(response, dialect.markers + dialect.endings)
    elif opening:
        messages.append(Message("assistant", opening))
    return Sample(messages or [Message("user", prompt)], response, tools, finished)


def prompt_column(row: Row, key: str | None = None, besides: Collection[str] = ()) -> str | None:
    """The column that holds the row's prompt. A `key` of '' means that there is none."""
    if key is not None:
        return key or None
    return next((column for column in PROMPT_COLUMNS if row.has(column) and column not in besides), None)


def prompt_in(row: Row, column: str | None) -> Any:
    """The prompt as text or messages. Alpaca's `instruction` and `input` make one prompt, whichever is named."""
    if column is None:
        return None
    prompt = as_text(row[column])
    if column.lower() in ("instruction", "input") and isinstance(prompt, str) and row.has("instruction", "input"):
        halves = as_text(row["instruction"]), as_text(row["input"])
        require(all(isinstance(half, str) for half in halves), "`instruction` and `input` must both be text")
        return "\n\n".join(filter(has_text, halves))
    return prompt


def with_context(row: Row, prompt: Sequence[Message]) -> list[Message]:
    """Puts the row's system prompt and LLaMA-Factory's `history` before the prompt, unless they are in it already."""
    messages = list(prompt)
    history = row.fields.get("history")
    if isinstance(history, list) and all(isinstance(turns, list) and len(turns) == 2 for turns in history):
        earlier = [
            {"role": r, "content": c} for two in row["history"] for r, c in zip(("user", "assistant"), two, strict=True)
        ]
        start = int(bool(messages) and messages[0].role == "system")
        messages[start:start] = read_messages(earlier)
    for column in reversed(_SYSTEM_COLUMNS):
        if has_text(system := row.get(column)):
            (message,) = read_messages({"role": "system", "content": system})
            if not any(m.role == "system" and message.content.strip() in m.content for m in messages):
                messages.insert(0, message)
    return messages


def read_sides(row: Row, column: str | None, cells: Mapping[str, Any] | Sequence[Any]) -> list[Sample]:
    """Returns a sample for each response in `cells`, with the prompt in `column`. A response may include the prompt.

    `cells` is a list, or a mapping from column names. With a mapping, a column such as `chosen_finished` is read too.
    """
    prompt = prompt_in(row, column)
    names = list(cells) if isinstance(cells, Mapping) else [""] * len(cells)
    samples = split_sides(prompt, *(cells.values() if isinstance(cells, Mapping) else cells))
    if column and not all(_repeats(prompt, sample.prompt) for sample in samples):
        row.leave_unread(column)
    completed = []
    for name, sample in zip(names, samples, strict=True):
        prefix = f"{name}_" if len(samples) > 1 else ""
        finished = is_finished(row.get(f"{prefix}finished"), row.get(f"{prefix}finish_reason"))
        tools = row.get("tools") or row.get("functions")
        completed.append(Sample(with_context(row, sample.prompt), sample.turns, tools, finished))
    return completed


def split_sides(prompt: Any, *sides: Any) -> list[Sample]:
    """Returns a sample for each side. If `prompt` is None, the sides' common prefix is the prompt."""
    sides = tuple(map(as_text, sides))
    if all(isinstance(side, str) for side in sides):
        return _from_texts(prompt, sides)
    turns = [[Message("assistant", side)] if isinstance(side, str) else read_messages(side) for side in sides]
    require(all(turns), "a response is an empty list of messages")
    whole = [messages for messages in turns if messages[0].role not in ("assistant", "tool")]
    given = [] if prompt is None else list(make_sample(prompt, [Message("assistant", "")]).prompt)
    samples = []
    for messages in turns:
        # ms-swift gives the whole conversation for one side, and only the response for the other.
        if messages not in whole:
            own = Sample.from_messages(whole[0]).prompt if whole and not given else given
            samples.append(Sample(_without_answer(own, turns), messages))
        elif isinstance(prompt, list) and not _repeats(prompt[-1:], messages):
            samples.append(Sample.from_messages(given + messages))
        else:  # A prompt column only repeats what the conversation says, but may add a system message.
            system = [m for m in given[:1] if m.role == "system" != messages[0].role]
            samples.append(Sample.from_messages(system + messages))
    return samples


def are_plain_texts(*sides: Any) -> bool:
    """Whether the sides are plain strings, which, unlike messages and transcripts, do not mark where the prompt
    ends."""
    return all(isinstance(side, str) for side in sides) and not find_dialect(commonprefix(sides))[0]


def as_text(value: Any) -> Any:
    """Converts a number or a bool to a string. JSON and Parquet may store a short answer such as 4 or true that way."""
    return str(value) if isinstance(value, int | float) and value == value else value


def _from_texts(prompt: Any, sides: Sequence[str]) -> list[Sample]:
    shared = commonprefix(sides)
    dialect, turns = find_dialect(shared) if len(sides) > 1 else (None, [])
    if dialect and (prompt is None or _repeats(prompt, turns)):
        # The response is everything after the last assistant header that the sides share.
        start = dialect.last_response_start(shared)
    elif prompt is None and len(sides) > 1:
        start = len(shared) - len(re.split(r"\s", shared)[-1])
    else:
        return [
            make_sample(prompt or "", side) if isinstance(prompt, str | None) else _after(prompt, side, sides)
            for side in sides
        ]
    return [make_sample(shared[:start], side[start:]) for side in sides]


def _after(prompt: Any, side: str, sides: Sequence[str]) -> Sample:
    return Sample(_without_answer(read_messages(prompt), [[Message("assistant", text)] for text in sides]), side)


def _without_answer(prompt: Sequence[Message], sides: list[list[Message]]) -> Sequence[Message]:
    """Drops the prompt's last message if it is one of the responses, so that it does not leak into the other side."""
    answers = {side[-1].content.strip() for side in sides} if len(sides) > 1 else set()
    return (
        prompt[:-1] if prompt and prompt[-1].role == "assistant" and prompt[-1].content.strip() in answers else prompt
    )


def _repeats(prompt: Any, messages: Sequence[Message]) -> bool:
    """Whether `messages` contain every message of `prompt`, apart from the assistant's."""
    turns = (find_dialect(prompt)[1] or [Message("user", prompt)]) if isinstance(prompt, str) else read_messages(prompt)
    said = {message.content.strip() for message in messages} | {""}
    return all(turn.content.strip() in said for turn in turns if turn.role != "assistant")
