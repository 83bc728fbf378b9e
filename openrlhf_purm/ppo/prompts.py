"""OpenRLHF reads only tidy files, so it gets a copy of each file of prompts as our reader sees it."""

import io
import json
import logging
from pathlib import Path
from typing import Any

import pandas

from openrlhf_purm.data.files import Row, read_rows
from openrlhf_purm.data.sample import read_messages
from openrlhf_purm.disk import write_text
from openrlhf_purm.errors import UserError, require

log = logging.getLogger(__name__)


def check_prompts(args: Any) -> None:
    require(args.data.prompt_dataset, "--data.prompt_dataset is required")
    for source in filter(_is_file, (args.eval.dataset or "").split(",")):
        _read(source, args.data)
    sources = args.data.prompt_dataset.split(",")
    counts = [len(_read(source, args.data)) for source in sources if _is_file(source)]
    if len(counts) == len(sources) and sum(counts) < args.rollout.batch_size:
        log.warning(
            f"an episode is one short step: there are {sum(counts):,} prompts, and --rollout.batch_size is "
            f"{args.rollout.batch_size:,}. Lower that and --train.batch_size, or raise --train.num_episodes"
        )


def hand_over_prompts(args: Any, folder: Path) -> None:
    if set(str(folder)) & set(",@[*?"):  # OpenRLHF would read such a path as a list, or a pattern.
        return
    for group, name in ((args.data, "prompt_dataset"), (args.eval, "dataset")):
        sources = (getattr(group, name) or "").split(",")
        for number, source in enumerate(sources):
            if _is_file(source):
                sources[number] = str(copy := folder / f".{name}-{number}" / "prompts.jsonl")
                write_text(copy, "".join(json.dumps(row, default=str) + "\n" for row in _read(source, args.data)))
        setattr(group, name, ",".join(sources) or None)


def _is_file(source: str) -> bool:
    """A folder, an Arrow file and a hub's data set are left to OpenRLHF."""
    path = Path(source)
    return path.suffix in (".json", ".jsonl", ".csv", ".parquet") or (path.is_file() and path.suffix != ".arrow")


def _read(source: str, data: Any) -> list[dict[str, Any]]:
    rows, labels = [], []
    for row in read_rows(source, column=data.input_key):
        with row.blamed():
            # OpenRLHF groups an evaluation by `datasource`.
            rows.append({data.input_key: _prompt(row, data), "datasource": row.fields.get("datasource") or "default"})
        labels.append(row[data.label_key] if data.label_key and row.has(data.label_key) else None)
    if not data.label_key:
        return rows
    require(labels.count(None) < len(labels), f"{source} has no `{data.label_key}`, which --data.label_key names")
    if {".csv", ".tsv"} & set(Path(source.lower()).suffixes):
        labels = _typed(labels)
    return [row | {data.label_key: label} for row, label in zip(rows, labels, strict=True)]


def _prompt(row: Row, data: Any) -> Any:
    if not row.has(data.input_key):
        columns = ", ".join(filter(row.has, row.fields))
        raise UserError(f"no `{data.input_key}`. Set --data.input_key to one of: {columns}")
    if isinstance(prompt := row[data.input_key], str):
        return prompt
    require(data.apply_chat_template, "a prompt that is not text needs --data.apply_chat_template")
    if isinstance(prompt, list) and all(isinstance(message, dict) and "role" in message for message in prompt):
        return prompt  # With any tool calls.
    return [message._asdict() for message in read_messages(prompt)]


def _typed(cells: list[Any]) -> list[Any]:
    """A table's column as OpenRLHF reads it, through pandas: numbers or bools if all of it is, and None for a gap."""
    text = pandas.DataFrame({"cells": cells}).to_csv(index=False)
    column = pandas.read_csv(io.StringIO(text), skip_blank_lines=False)["cells"]
    return [None if pandas.isna(value) else value for value in column.tolist()]
