"""OpenRLHF reads only tidy files, so it gets a copy of each file of prompts as our reader sees it."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pandas import Series, to_numeric

from openrlhf_purm.data.files import read_rows
from openrlhf_purm.data.sample import read_messages
from openrlhf_purm.disk import write_text
from openrlhf_purm.errors import require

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
    rows = []
    for row in read_rows(source):
        with row.blamed():
            columns = ", ".join(name for name in row.fields if row.has(name))
            require(row.has(data.input_key), f"no `{data.input_key}`. Set --data.input_key to one of: {columns}")
            if not isinstance(prompt := row[data.input_key], str):
                require(data.apply_chat_template, "a prompt that is not text needs --data.apply_chat_template")
                read_messages(prompt)
        rows.append({key: row[key] if row.has(key) else None for key in (data.label_key, data.input_key) if key})
        rows[-1]["datasource"] = row.fields.get("datasource") or "default"  # OpenRLHF groups an evaluation by it.
    if data.label_key:
        labels = [row[data.label_key] for row in rows]
        require(labels.count(None) < len(labels), f"{source} has no `{data.label_key}`, which --data.label_key names")
        if {".csv", ".tsv"} & set(Path(source.lower()).suffixes):
            with suppress(ValueError, TypeError):  # As in OpenRLHF, a table's column of numbers gives numbers.
                for fields, label in zip(rows, to_numeric(Series(labels)).tolist(), strict=True):
                    fields[data.label_key] = label
    return rows
