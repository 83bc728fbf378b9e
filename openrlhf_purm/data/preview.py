"""Reads a file of pairs, samples or prompts, and formats its rows for `purm data`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from textwrap import indent
from typing import Any, NamedTuple, Self

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import read_rows
from openrlhf_purm.data.layouts import UnknownLayout, read_pairs
from openrlhf_purm.data.messages import Message, to_json
from openrlhf_purm.data.rendering import Rendered
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import as_row, read_candidates, read_samples
from openrlhf_purm.data.sides import prompt_column, read_sides
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import RowError

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
"""Control characters in a file must not reach the terminal."""


class Item(NamedTuple):
    samples: Mapping[str, Sample]
    """A pair's `chosen` and `rejected`, a lone `sample`, or a `prompt` with no response."""
    margin: float = 0.0


class Shown(NamedTuple):
    """The exact input that a model receives for one sample."""

    texts: list[str]
    """One for each window."""
    tokens: list[int]
    prompt_cut: int

    @classmethod
    def of(cls, rendered: Rendered, tokenizer: Any) -> Self:
        texts = [tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in rendered.windows]
        return cls(texts, list(map(len, rendered.windows)), rendered.prompt_cut)


def read_anything(source: str, split: str, columns: Columns, tally: Tally) -> tuple[str, Iterator[Item]]:
    """Returns what the file holds ("pair", "sample" or "prompt"), and an iterator over its items."""
    try:
        pairs = read_pairs(source, columns, split, tally)
        pairs = chain([next(pairs)], pairs)
        return "pair", (Item({"chosen": pair.chosen, "rejected": pair.rejected}, pair.margin) for pair in pairs)
    except RowError as error:
        first = next(read_rows(source, split))
        if not isinstance(error.__cause__, UnknownLayout) or not prompt_column(first, columns.prompt_key):
            raise
    if first.has("responses"):
        return "sample", (Item({"sample": s}) for s in chain(*read_candidates(source, split, columns, tally)))
    try:
        next(read_samples(source, split))
    except RowError:
        return "prompt", _prompts(source, split, columns, tally)
    return "sample", (Item({"sample": sample}) for sample in read_samples(source, split, tally))


def _prompts(source: str, split: str, columns: Columns, tally: Tally) -> Iterator[Item]:
    for row in read_rows(source, split):
        with row.blamed():
            column = prompt_column(row, columns.prompt_key) or "prompt"
            (sample,) = read_sides(row, column, [""])
        tally.note_layout(f"`{column}`")
        tally.unread.update(row.unread)
        yield Item({"prompt": sample})


def as_json(item: Item, shown: Mapping[str, Shown]) -> dict[str, Any]:
    rows = {
        name: as_row(sample) | ({"model_input": shown[name]._asdict()} if shown else {})
        for name, sample in item.samples.items()
    }
    if "prompt" in rows:
        return {key: value for key, value in rows["prompt"].items() if key in ("prompt", "tools")}
    return rows.get("sample") or rows | {"margin": item.margin}


def as_text(title: str, item: Item, shown: Mapping[str, Shown]) -> str:
    first, *_ = item.samples.values()
    shared = all(sample.context == first.context for sample in item.samples.values())
    lines = [f"── {title}" + (f", margin {item.margin:g}" if item.margin else "")]
    lines += _context(first) if shared else []
    for name, sample in item.samples.items():
        if name != "prompt":
            turns = _messages(sample.turns) if shared else _context(sample) + _messages(sample.turns)
            lines += turns if name == "sample" else [f"{name}:", *(indent(turn, "  ") for turn in turns)]
    text = "\n".join(lines)
    for name, (texts, tokens, prompt_cut) in shown.items():
        for number, (window, count) in enumerate(zip(texts, tokens, strict=True), 1):
            part = f", window {number} of {len(texts)}" * (len(texts) > 1)
            cut = f", after {prompt_cut:,} were cut from the prompt" * bool(prompt_cut)
            text += f"\n┄┄ {name}, as the model gets it{part} ({count:,} tokens{cut})\n{window}"
    return text.translate(_ESCAPES) + "\n"


def _context(sample: Sample) -> list[str]:
    return [_labelled("tool definition", to_json(tool)) for tool in sample.tools] + _messages(sample.prompt)


def _messages(messages: Sequence[Message]) -> list[str]:
    lines = []
    for message in messages:
        role, fields = message.role + " (cut off)" * (not message.finished), message.as_dict()
        lines += [_labelled(f"{role} reasons", message.reasoning)] if message.reasoning else []
        lines += [_labelled(role, message.content)] if message.content or not message.tool_calls else []
        lines += [_labelled(f"{role} calls", to_json(call["function"])) for call in message.tool_calls]
        shown = ("role", "content", "reasoning_content", "finish_reason", "tool_calls")
        lines += [f"  {name}: {to_json(value)}" for name, value in fields.items() if name not in shown]
    return lines


def _labelled(label: str, text: str) -> str:
    """Prefixes the text with its label. Later lines are indented, so that they cannot be mistaken for another turn."""
    return f"{label}: " + text.replace("\n", "\n    ")
