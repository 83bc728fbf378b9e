"""Turns rows into samples and pairs."""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.dialects import KNOWN, make_sample, parse_transcript, trim
from openrlhf_purm.data.files import Row, read_rows
from openrlhf_purm.data.sample import Message, Pair, Sample, read_messages
from openrlhf_purm.errors import UserError

_PROMPT_COLUMNS = (
    "prompt",
    "conversations",
    "messages",
    "context_messages",
    "question",
    "instruction",
    "input",
    "query",
)


def read_samples(source: str, split: str = "train") -> Iterator[Sample]:
    """Rows with `prompt` and `response`, or with `messages`."""
    for row in read_rows(source, split):
        with row.blamed():
            if row.has("messages") and not row.has("response"):
                yield Sample.from_messages(read_messages(row["messages"]))
            else:
                yield _side(
                    _with_system(row, _prompt(row) if _prompt(row) is not None else row["prompt"]), row["response"]
                )


def read_pairs(source: str, columns: Columns | None = None, split: str = "train") -> Iterator[Pair]:
    columns = columns or Columns()
    for row in read_rows(source, split):
        with row.blamed():
            if not row.has(columns.chosen_key) and not row.has(columns.rejected_key):
                raise UserError(
                    f"there is no `{columns.chosen_key}` or `{columns.rejected_key}`. The columns are: "
                    f"{', '.join(row.fields)}. Name the two sides with --data.chosen_key and --data.rejected_key"
                )
            prompt = row[columns.prompt_key] if columns.prompt_key else _prompt(row)
            yield make_pair(_with_system(row, prompt), row[columns.chosen_key], row[columns.rejected_key])


def make_pair(prompt: Any, chosen: Any, rejected: Any) -> Pair:
    """A pair from two sides, which may hold their prompt themselves."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected])
        if dialect := next((dialect for dialect in KNOWN if parse_transcript(shared, [dialect])), None):
            # The response starts at the last shared assistant turn: whatever follows is its text.
            opener = next(header for header, role in dialect.headers.items() if role == "assistant")
            prompt = shared[: shared.rindex(opener) + len(opener)]
            chosen, rejected = (trim(side[len(prompt) :], dialect.markers) for side in (chosen, rejected))
        elif prompt is None:
            prompt = shared[: len(shared) - len(re.split(r"\s", shared)[-1])]
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    return Pair(_side(prompt, chosen), _side(prompt, rejected))


def _prompt(row: Row) -> Any:
    column = next((column for column in _PROMPT_COLUMNS if row.has(column)), None)
    if column == "instruction" and row.fields.get("input"):
        return f"{row['instruction']}\n\n{row['input']}"
    return row[column] if column else None


def _with_system(row: Row, prompt: Any) -> Any:
    if prompt is None or not row.fields.get("system"):
        return prompt
    messages = make_sample(prompt, "").prompt
    return messages if messages[0].role == "system" else [Message("system", str(row["system"])), *messages]


def _side(prompt: Any, side: Any) -> Sample:
    if isinstance(side, int | float) and not isinstance(side, bool):
        side = str(side)
    if isinstance(side, str):
        return make_sample("" if prompt is None else prompt, side)
    sample = Sample.from_messages(read_messages(side))
    if prompt is None or (sample.prompt and sample.prompt[0].role != "assistant"):
        return sample  # The side is a whole conversation, so a prompt column only repeats it.
    return Sample(make_sample(prompt, "").prompt + sample.prompt, sample.response)
