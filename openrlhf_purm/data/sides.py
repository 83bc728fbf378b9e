"""From the cells of a row to samples: where the prompt is, and where the response starts."""

import re
from os.path import commonprefix
from typing import Any

from openrlhf_purm.data.dialects import KNOWN, make_sample, parse_transcript, trim
from openrlhf_purm.data.files import Row
from openrlhf_purm.data.sample import Message, Sample, read_messages

PROMPT_COLUMNS = (
    "prompt",
    "conversations",
    "messages",
    "context_messages",
    "question",
    "instruction",
    "input",
    "query",
)


def prompt_of(row: Row, key: str | None = None) -> Any:
    """The row's prompt, as text or messages, or None if it has no column of its own."""
    column = key or next((column for column in PROMPT_COLUMNS if row.has(column)), None)
    if column is None:
        return None
    prompt = _as_text(row[column])
    if not key and column == "instruction" and row.fields.get("input"):
        prompt = f"{prompt}\n\n{row['input']}"
    if isinstance(prompt, str) and "\n<extra_id_1>Assistant\n" in prompt:  # HelpSteer2's earlier turns.
        parts = ["User", *re.split(r"\n<extra_id_1>(User|Assistant)\n", prompt)]
        prompt = [Message(*turn) for turn in zip(parts[::2], parts[1::2], strict=True)]
    if row.fields.get("system") and (messages := make_sample(prompt, "").prompt) and messages[0].role != "system":
        prompt = [Message("system", str(row["system"])), *messages]
    return prompt


def two_sides(prompt: Any, first: Any, second: Any) -> tuple[Sample, Sample]:
    """Two responses to one prompt, which they may hold themselves."""
    if isinstance(first, str) and isinstance(second, str):
        shared = commonprefix([first, second])
        if dialect := next((dialect for dialect in KNOWN if parse_transcript(shared, [dialect])), None):
            # The response starts at the last shared assistant turn: whatever follows is its text.
            opener = next(header for header, role in dialect.headers.items() if role == "assistant")
            prompt = shared[: shared.rindex(opener) + len(opener)]
            first, second = (trim(side[len(prompt) :], dialect.markers) for side in (first, second))
        elif prompt is None:
            prompt = shared[: len(shared) - len(re.split(r"\s", shared)[-1])]
            first, second = first[len(prompt) :], second[len(prompt) :]
    return one_side(prompt, first), one_side(prompt, second)


def one_side(prompt: Any, side: Any) -> Sample:
    if isinstance(side := _as_text(side), str):
        return make_sample("" if prompt is None else prompt, side)
    sample = Sample.from_messages(read_messages(side))
    if prompt is None or (sample.prompt and sample.prompt[0].role != "assistant"):
        return sample  # The side is a whole conversation, so a prompt column only repeats it.
    return Sample(make_sample(prompt, "").prompt + sample.prompt, sample.response)


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) and value == value else value
