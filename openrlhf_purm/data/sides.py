"""From the cells of a row to samples: where the prompt is, and where the response starts."""

import re
from os.path import commonprefix
from typing import Any

from openrlhf_purm.data.dialects import KNOWN, make_sample, parse_transcript, trim
from openrlhf_purm.data.files import Row
from openrlhf_purm.data.sample import Message, Sample, read_messages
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


def prompt_of(row: Row, key: str | None = None) -> Any:
    """The row's prompt, as text or messages, or None if it has no column of its own."""
    column = next(filter(row.has, PROMPT_COLUMNS), None) if key is None else key
    if not column:
        return None
    prompt = _as_text(row[column])
    if not key and column == "instruction" and row.fields.get("input"):
        prompt = f"{prompt}\n\n{row['input']}"
    if isinstance(prompt, str) and "\n<extra_id_1>Assistant\n" in prompt:  # HelpSteer2's earlier turns.
        parts = ["User", *re.split(r"\n<extra_id_1>(User|Assistant)\n", prompt)]
        prompt = [Message(*turn) for turn in zip(parts[::2], parts[1::2], strict=True)]
    return prompt


def sides_of(row: Row, prompt_key: str | None, first: Any, second: Any) -> tuple[Sample, Sample]:
    """Two of the row's responses, each after its prompt."""
    prompt = prompt_of(row, prompt_key)
    if prompt is None and prompt_key is None and isinstance(first, str) and not parse_transcript(first):
        texts = [
            name
            for name, cell in row.fields.items()
            if isinstance(cell, str) and " " in cell and cell not in (first, second)
        ]
        require(
            not set(texts) - {"system"},
            f"the prompt may be in `{'` or `'.join(texts)}`. "
            "Name its column with --data.prompt_key, or give that flag '' for none",
        )
    one, other = two_sides(prompt, first, second)
    return with_system(row, one), with_system(row, other)


def with_system(row: Row, sample: Sample) -> Sample:
    if not row.fields.get("system") or any(message.role == "system" for message in sample.prompt):
        return sample
    return Sample((Message("system", str(row["system"]).strip()), *sample.prompt), sample.response)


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
