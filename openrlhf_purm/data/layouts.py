"""Recognises a file's layout from its first row, and turns its rows into pairs."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, combinations, groupby, islice, product
from typing import Any

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import Row, read_rows
from openrlhf_purm.data.sample import Pair, Sample, read_messages
from openrlhf_purm.data.sides import one_side, prompt_of, sides_of, with_system
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.verdicts import Winner, number
from openrlhf_purm.errors import UserError, require

MAX_RESPONSES = 256
"""The most rated responses to one prompt. Every two of them make a pair."""

_SIDES = ("response", "output", "answer", "completion", "conversation", "conv")
_WINNERS = ("winner", "better_response_id", "preference", "label", "preferred", "choice", "better")
_RATINGS = ("helpfulness", "rating", "score", "label")

Comparison = tuple[Sample, Sample, float | None, float]
"""Two samples, the first's lead in rating if there are ratings, and its sign: positive if the first won."""
Reader = Callable[[Row], Iterable[Comparison]]


def read_samples(source: str, split: str = "train") -> Iterator[Sample]:
    """Rows with `prompt` and `response`, or with `messages`."""
    for row in read_rows(source, split):
        with row.blamed():
            if row.has("messages") and not row.has("response"):
                yield Sample.from_messages(read_messages(row["messages"]))
            else:
                prompt = prompt_of(row)
                yield with_system(row, one_side(row["prompt"] if prompt is None else prompt, row["response"]))


def read_pairs(
    source: str, columns: Columns | None = None, split: str = "train", tally: Tally | None = None
) -> Iterator[Pair]:
    """The pairs that have a winner. `tally` learns the layout, and what was dropped."""
    columns, tally = columns or Columns(), tally or Tally()
    rows = read_rows(source, split)
    first = next(rows)
    with first.blamed():
        layout, reader = _recognise(first, columns, partial(read_rows, source, split))
    if layout not in tally.layouts:
        tally.layouts.append(layout)
    rows = chain([first], rows)
    found = False
    for row in _gathered(rows, columns, tally) if layout.startswith("rated") else rows:
        with row.blamed():
            for one, other, lead, sign in reader(row):
                if not sign or not (one.response or other.response):
                    tally.dropped["with no response" if sign else "ties"] += 1
                    continue
                margin = number(row, columns.margin_key) if columns.margin_key else abs(lead or 0)
                found = True
                yield Pair(*((one, other) if sign > 0 else (other, one)), margin, row.fields.get("subset"))
    require(found, f"{source} has no pair with a winner. It was read as {layout}")


def _recognise(row: Row, columns: Columns, all_rows: Callable[[], Iterable[Row]]) -> tuple[str, Reader]:
    def first_of(names: Iterable[str]) -> str | None:
        return next(filter(row.has, [columns.label_key] if columns.label_key else names), None)

    require(
        not columns.label_key or row.has(columns.label_key), f"there is no `{columns.label_key}` (--data.label_key)"
    )
    sides = columns.side_keys or _side_columns(row)
    if not columns.side_keys and (row.has(columns.chosen_key) or row.has(columns.rejected_key)):
        return f"`{columns.chosen_key}` and `{columns.rejected_key}`", partial(_chosen_and_rejected, columns)
    if sides:
        names = f"`{sides[0]}` and `{sides[1]}`"
        if label := first_of(_WINNERS):
            winner = Winner(label, sides, columns.labels, all_rows)
            return f"{names} by `{label}`", lambda row: [(*_both(row, sides, columns), None, winner(row))]
        if ratings := _rating_columns(row, sides):
            return f"{names} by `{ratings[0]}` and `{ratings[1]}`", partial(_by_ratings, columns, sides, ratings)
    elif row.has("targets") or row.has("target_scores"):
        return "scored choices", partial(_scored_choices, columns)
    elif (response := next(filter(row.has, _SIDES[:4]), None)) and (rating := first_of(_RATINGS)):
        return f"rated `{response}` by `{rating}`", partial(_rated, columns, response, rating)
    raise UserError(
        f"cannot find a preference in the columns {', '.join(row.fields)}. Name the better and the worse side with "
        "--data.chosen_key and --data.rejected_key, or two sides and their winner with --data.side_keys and "
        "--data.label_key"
    )


def _side_columns(row: Row) -> tuple[str, str] | None:
    endings = product(_SIDES, ("_", ""), ("01", "12", "ab"))
    candidates = ((f"{stem}{joint}{ends[0]}", f"{stem}{joint}{ends[1]}") for stem, joint, ends in endings)
    return next((sides for sides in candidates if row.has(*sides)), None)


def _rating_columns(row: Row, sides: tuple[str, str]) -> tuple[str, str] | None:
    for word, form in product(("rating", "score"), ("{side}_{word}", "{word}_{side}", "{word}_{end}")):
        first, second = (form.format(side=side, word=word, end=side[-1]) for side in sides)
        if row.has(first, second):
            return first, second
    return None


def _both(row: Row, sides: tuple[str, str], columns: Columns) -> tuple[Sample, Sample]:
    first, second = row[sides[0]], row[sides[1]]
    if row.has("turn") and isinstance(first, list):  # MT-Bench keeps both turns in a row that judges the first.
        first, second = (_up_to_turn(side, int(number(row, "turn"))) for side in (first, second))
    return sides_of(row, columns.prompt_key, first, second)


def _up_to_turn(side: Any, turn: int) -> Any:
    messages = read_messages(side)
    answers = [place for place, message in enumerate(messages) if message.role == "assistant"]
    return messages[: answers[turn - 1] + 1] if 0 < turn < len(answers) else messages


def _chosen_and_rejected(columns: Columns, row: Row) -> Iterator[Comparison]:
    sides = columns.chosen_key, columns.rejected_key
    ratings = _rating_columns(row, sides)
    lead = number(row, ratings[0]) - number(row, ratings[1]) if ratings else None
    margin = number(row, "margin") if row.fields.get("margin") not in (None, "") else lead
    # RewardBench 2 has a list of texts on each side.
    lists = [v if isinstance(v, list) and v and isinstance(v[0], str) else [v] for v in (row[side] for side in sides)]
    for chosen, rejected in product(*lists):
        yield (*sides_of(row, columns.prompt_key, chosen, rejected), margin, lead != 0)


def _by_ratings(columns: Columns, sides: tuple[str, str], ratings: tuple[str, str], row: Row) -> Iterator[Comparison]:
    lead = number(row, ratings[0]) - number(row, ratings[1])
    yield (*_both(row, sides, columns), lead, lead)


def _scored_choices(columns: Columns, row: Row) -> Iterator[Comparison]:
    """HHH, as the hub has it or as BIG-bench does."""
    targets = row.fields.get("target_scores") or row["targets"]
    require(isinstance(targets, dict), "`targets` must hold `choices` and their `labels`")
    scored = zip(targets["choices"], targets["labels"], strict=True) if "choices" in targets else targets.items()
    for (first, one), (second, other) in combinations(scored, 2):
        yield (*sides_of(row, columns.prompt_key, first, second), None, one - other)


def _rated(columns: Columns, response: str, rating: str, group: Row) -> Iterator[Comparison]:
    rated = []
    for row in group["rows"]:
        with row.blamed():
            sample = with_system(row, one_side(prompt_of(row, columns.prompt_key), row[response]))
            rated.append((sample, number(row, rating)))
    for (first, one), (second, other) in combinations(rated, 2):
        yield first, second, one - other, one - other


def _gathered(rows: Iterable[Row], columns: Columns, tally: Tally) -> Iterator[Row]:
    """For each prompt, one row that holds all of its rows, wherever they stood. They are sorted on disk."""

    def record(row: Row) -> tuple[str, str, str]:
        with row.blamed():
            prompt = prompt_of(row, columns.prompt_key)
            key = json.dumps(row["prompt"] if prompt is None else prompt)
        return key, row.where, json.dumps(row.fields, default=str)

    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (prompt, place, fields)")
        database.executemany("INSERT INTO rows VALUES (?, ?, ?)", map(record, rows))
        ordered = database.execute("SELECT * FROM rows ORDER BY min(rowid) OVER (PARTITION BY prompt), rowid")
        for _, records in groupby(ordered, key=lambda record: record[0]):
            group = [Row(where, json.loads(fields)) for _, where, fields in islice(records, MAX_RESPONSES + 1)]
            require(
                len(group) <= MAX_RESPONSES, f"{group[0].where}: its prompt has over {MAX_RESPONSES} rated responses"
            )
            if len(group) == 1:
                tally.dropped["rows whose prompt has no other response"] += 1
            yield Row(group[0].where, group[0].fields | {"rows": group})
