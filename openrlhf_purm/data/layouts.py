"""Detects a file's layout (how its columns express a preference) from its first row, and turns its rows into pairs."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, combinations, groupby, islice, product
from typing import Any, NamedTuple

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import Row, read_rows
from openrlhf_purm.data.messages import has_text, read_messages
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.data.sides import PROMPT_COLUMNS, are_plain_texts, as_text, prompt_column, prompt_in, read_sides
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.verdicts import SIGNED_COLUMNS, Winner, number, rating
from openrlhf_purm.errors import UserError, require

MAX_RESPONSES = 256
"""The most rated responses to one prompt. Every two of them make a pair, so the pairs grow quadratically."""

RESPONSE_COLUMNS = ("response", "output", "answer", "completion")
_BETTER_AND_WORSE = (
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
    ("response", "rejected_response"),
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
)
"""Other names for `chosen` and `rejected`."""
_SIDE_STEMS = (*RESPONSE_COLUMNS, "conversation", "conv")
_WINNERS = ("winner", "better_response_id", "preference", "label", "preferred", "choice", "better", *SIGNED_COLUMNS)
_RATINGS = ("helpfulness", "rating", "score", "overall_score", "label", "kto_tag", "rank")
_LISTS = ("completions", "responses", "answers")


class Comparison(NamedTuple):
    first: Sample
    second: Sample
    lead: float
    """Positive if the first won, negative if the second did, and 0 for a tie."""
    margin: float = 0.0
    question: str | None = None
    styles: tuple[int, int] | None = None


class Layout(NamedTuple):
    name: str
    read: Callable[[Row], Iterable[Comparison]]
    gather: Callable[[Iterable[Row]], Iterable[Row]] = iter
    """Merges the rows that `read` needs to see together."""


class NoPrompt(Exception):
    """The row's prompt is missing, in a file whose other rows have one."""


@dataclass
class Source:
    """The settings and state shared by all the rows of one file."""

    columns: Columns
    all_rows: Callable[[], Iterable[Row]]
    tally: Tally

    def label(self, row: Row, names: Iterable[str]) -> str | None:
        wanted = [self.columns.label_key] if self.columns.label_key else list(names)
        return next(chain(filter(row.has, wanted), filter(row.names, wanted)), None)

    def sides(self, row: Row, cells: dict[str, Any] | list[Any]) -> list[Sample]:
        key, values = self.columns.prompt_key, list(map(as_text, cells.values() if isinstance(cells, dict) else cells))
        column = prompt_column(row, key, besides=list(cells) if isinstance(cells, dict) else ())
        if column and (row.has(column) or not row.names(column)) and has_text(prompt_in(row, column)):
            return read_sides(row, column, cells)
        if key != "" and are_plain_texts(*values):
            if self._has_prompts:
                raise NoPrompt
            if column and row.has(column):  # Every prompt is empty, so the responses stand alone.
                return read_sides(row, column, cells)
            self._check_no_other_prompt(row, values)
        return read_sides(row, None, cells)

    @cached_property
    def _has_prompts(self) -> bool:
        names = [self.columns.prompt_key] if self.columns.prompt_key else PROMPT_COLUMNS
        return any(has_text(as_text(row.get(name))) for row in self.all_rows() for name in names)

    @staticmethod
    def _check_no_other_prompt(row: Row, sides: list[Any]) -> None:
        texts = [
            name for name, cell in row.fields.items() if isinstance(cell, str) and " " in cell and cell not in sides
        ]
        require(
            not set(texts) - {"system", "system_prompt", "tools"},
            f"the prompt may be in `{'` or `'.join(texts)}`. "
            "Name its column with --data.prompt_key, or give that flag '' for none",
        )


def read_pairs(
    source: str, columns: Columns | None = None, split: str = "train", tally: Tally | None = None, ties: bool = False
) -> Iterator[Pair]:
    """Yields the pairs that have a winner, and tied pairs too if `ties` is set.

    `tally` records the layout, the dropped rows and the unread columns.
    """
    return pairs_in(source, partial(read_rows, source, split), columns or Columns(), tally or Tally(), ties)


def pairs_in(
    name: str, all_rows: Callable[[], Iterable[Row]], columns: Columns, tally: Tally, ties: bool = False
) -> Iterator[Pair]:
    rows = iter(all_rows())
    first = next(rows)
    with first.blamed():
        layout = recognise(first, Source(columns, all_rows, tally))
    tally.note_layout(layout.name)
    found = False
    for row in layout.gather(chain([first], rows)):
        with row.blamed():
            pairs = list(_pairs(row, layout, columns, tally, ties))
        found = found or bool(pairs)
        yield from pairs
    require(found, f"{name} has no pair with a winner: {tally.reading}")


def _pairs(row: Row, layout: Layout, columns: Columns, tally: Tally, ties: bool) -> Iterator[Pair]:
    try:
        comparisons = list(layout.read(row))
    except NoPrompt:
        tally.dropped["with no prompt"] += 1
        return
    margin = columns.margin_key and number(row[columns.margin_key], columns.margin_key)
    subset = row.get("subset") or (row.get("domain") if any(one.styles for one in comparisons) else None)
    tally.unread.update(row.unread)
    for first, second, lead, own_margin, question, styles in comparisons:
        chosen, rejected = (first, second) if lead > 0 else (second, first)
        if not lead and ties:
            yield Pair(chosen, rejected, target=0.5, where=row.where)
        elif not lead:
            tally.dropped["ties"] += 1
        elif chosen.empty:
            tally.dropped["whose better side is empty"] += 1
        else:
            size = abs(own_margin) if margin is None else float(margin)
            yield Pair(chosen, rejected, size, subset, question=question, styles=styles, where=row.where)


def recognise(row: Row, source: Source) -> Layout:
    label_key = source.columns.label_key
    require(
        not label_key or row.has(label_key) or _first_in_list(row).has(label_key),
        f"there is no `{label_key}` (--data.label_key)",
    )
    for attempt in (_two_sides,) if source.columns.side_keys else LAYOUTS:
        if layout := attempt(row, source):
            return layout
    raise UnknownLayout(
        f"cannot find a preference in the columns {', '.join(row.fields)}. Name the better and the worse side with "
        "--data.chosen_key and --data.rejected_key, or two sides and their winner with --data.side_keys and "
        "--data.label_key"
    )


class UnknownLayout(UserError):
    """The rows match no known layout of preference pairs."""


def _better_and_worse(row: Row, source: Source) -> Layout | None:
    """Chosen and rejected columns, as in TRL, HH, ShareGPT, OpenAI and ms-swift. Benchmarks may put lists in them."""
    sides = source.columns.chosen_key, source.columns.rejected_key
    if not any(map(row.has, sides)):
        defaults = sides == (Columns.chosen_key, Columns.rejected_key)
        if not defaults or not (known := [names for names in _BETTER_AND_WORSE if row.has(*names)]):
            return None
        sides = known[0]

    def read(row: Row) -> Iterator[Comparison]:
        ratings = _rating_columns(row, sides) or _rating_columns(row, ("chosen", "rejected"))
        lead = rating(row, ratings[0]) - rating(row, ratings[1]) if ratings else None
        margin = number(row["margin"], "margin") if row.get("margin") not in (None, "") else lead
        better, worse = (cell if _is_list_of_texts(cell) else [cell] for cell in (row[side] for side in sides))
        # In RewardBench 2, the right answer must beat all the wrong ones. In RM-Bench, each pair counts separately.
        question = row.where if len(better) == 1 < len(worse) else None
        if row.get("subset") == "Ties":  # Their `id`, such as ref:7 or tied:7, says which two rows belong together.
            question = name if ":" in (name := str(row.get("id"))) else row.where
        has_styles = len(better) == len(worse) == 3 and not question
        for styles in product(range(len(better)), range(len(worse))):
            first, second = source.sides(row, {sides[0]: better[styles[0]], sides[1]: worse[styles[1]]})
            yield Comparison(first, second, lead != 0, margin or 0, question, styles if has_styles else None)

    return Layout(f"`{sides[0]}` and `{sides[1]}`", read)


def _two_sides(row: Row, source: Source) -> Layout | None:
    """Two responses, with a label that names the winner or a rating of each."""
    endings = product(_SIDE_STEMS, ("_", ""), ("01", "12", "ab"))
    named = ((f"{stem}{joint}{ends[0]}", f"{stem}{joint}{ends[1]}") for stem, joint, ends in endings)
    if not (sides := source.columns.side_keys or next((both for both in named if row.has(*both)), None)):
        return None

    def compare(row: Row, lead: float, margin: float) -> list[Comparison]:
        cells = {side: row[side] for side in sides}
        if row.has("turn") and isinstance(
            cells[sides[0]], list
        ):  # MT-Bench stores both turns even in rows that judge only the first.
            cells = {
                side: _up_to_turn(cell, int(number(row["turn"], "turn")), source.tally) for side, cell in cells.items()
            }
        first, second = source.sides(row, cells)
        return [Comparison(first, second, lead, margin)]

    def by_label(row: Row) -> list[Comparison]:
        if not has_text(as_text(row.get(winner.column))) and "" not in winner.labels:
            source.tally.dropped["with no label"] += 1
            return []
        return compare(row, lead := winner(row), lead * winner.gives_margin)

    def by_ratings(columns: tuple[str, str], row: Row) -> list[Comparison]:
        return compare(row, lead := rating(row, columns[0]) - rating(row, columns[1]), lead)

    names = f"`{sides[0]}` and `{sides[1]}`"
    if label := source.label(row, _WINNERS):
        winner = Winner(label, sides, source.columns.labels, source.all_rows)
        return Layout(f"{names} by `{label}`", by_label)
    if ratings := _rating_columns(row, sides):
        return Layout(f"{names} by `{ratings[0]}` and `{ratings[1]}`", partial(by_ratings, ratings))
    return None


def _scored_choices(row: Row, source: Source) -> Layout | None:
    """Answer choices with scores, as in the HHH data set on the hub or in BIG-bench."""

    def read(row: Row) -> Iterator[Comparison]:
        targets = row.get("target_scores") or row["targets"]
        require(isinstance(targets, dict), "`targets` must hold `choices` and their `labels`")
        listed = "choices" in targets
        choices, labels = (targets["choices"], targets.get("labels")) if listed else ([*targets], [*targets.values()])
        return _every_two(row, source, choices, _numbers(labels, choices, "labels"))

    return Layout("scored choices", read) if row.has("targets") or row.has("target_scores") else None


def _rated_list(row: Row, source: Source) -> Layout | None:
    """A list of responses, each with its rank or rating (UltraFeedback, Nectar), or beside a list of ratings."""
    if not (column := _list_column(row)):
        return None
    if scores := source.label(row, ("scores", "ratings", "rewards", "ranks")):

        def beside(row: Row) -> Iterator[Comparison]:
            values = _numbers(row[scores], row[column], scores)
            return _every_two(row, source, row[column], [-v for v in values] if "rank" in scores else values)

        return Layout(f"`{column}` by `{scores}`", beside)
    item = _first_in_list(row)
    response, label = next(filter(item.has, (*RESPONSE_COLUMNS, "text", "content")), None), source.label(item, _RATINGS)
    if not (response and label):
        return None

    def inside(row: Row) -> Iterator[Comparison]:
        require(all(isinstance(item, dict) for item in row[column]), f"each of `{column}` must have a `{label}`")
        items = [Row.of(row.where, item) for item in row[column]]
        responses, values = [item[response] for item in items], [rating(item, label) for item in items]
        source.tally.unread.update({f"{column}.{name}" for item in items for name in item.unread})
        return _every_two(row, source, responses, values)

    return Layout(f"`{column}` by `{label}`", inside)


def _better_first(row: Row, source: Source) -> Layout | None:
    """LLaMA-Factory's early files, whose `output` is the better response and then the worse."""

    def read(row: Row) -> list[Comparison]:
        require(_is_list_of_texts(row["output"]) and len(row["output"]) == 2, "`output` must be a list of two texts")
        first, second = source.sides(row, row["output"])
        return [Comparison(first, second, 1)]

    if _is_list_of_texts(row.fields.get("output")) and not source.label(row, _WINNERS + _RATINGS):
        return Layout("`output`, with the better first", read)
    return None


def _rated_rows(row: Row, source: Source) -> Layout | None:
    """One response a row, with its rating (HelpSteer2) or a thumb up or down (KTO)."""
    response = next(filter(row.has, (*RESPONSE_COLUMNS, "messages", "conversations")), None)
    if not response or not (label := source.label(row, _RATINGS)):
        return None

    def sample(row: Row) -> Sample:
        return source.sides(row, {response: row[response]})[0]

    def read(group: Row) -> Iterator[Comparison]:
        rated = []
        for row in group["rows"]:
            with row.blamed():
                rated.append((sample(row), rating(row, label)))
            row.used.update(("subset", source.columns.margin_key))
            source.tally.unread.update(row.unread)
        group.used.update(group.fields)
        for (first, one), (second, other) in combinations(rated, 2):
            yield Comparison(first, second, one - other, one - other)

    return Layout(f"rated `{response}` by `{label}`", read, partial(_gathered, sample, source.tally))


LAYOUTS = (_better_and_worse, _two_sides, _scored_choices, _rated_list, _better_first, _rated_rows)
"""The layout detectors. Each gets a file's first row, and returns a `Layout` or None. The first match is used."""


def _list_column(row: Row) -> str | None:
    return next((name for name in _LISTS if isinstance(row.fields.get(name), list) and row.fields[name]), None)


def _first_in_list(row: Row) -> Row:
    first = (column := _list_column(row)) and row.fields[column][0]
    return Row.of(row.where, first if isinstance(first, dict) else {})


def _is_list_of_texts(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(item, str) for item in cell)


def _rating_columns(row: Row, sides: Sequence[str]) -> tuple[str, str] | None:
    for word, form in product(("rating", "score"), ("{side}_{word}", "{word}_{side}", "{word}_{end}")):
        first, second = (form.format(side=side, word=word, end=side[-1]) for side in sides)
        if row.has(first, second):
            return first, second
    return None


def _up_to_turn(side: Any, turn: int, tally: Tally) -> Any:
    messages = read_messages(side)
    answers = [place for place, message in enumerate(messages) if message.role == "assistant"]
    if not 0 < turn < len(answers):
        return messages
    tally.dropped["endings of conversations that come after the judged `turn`"] += 1
    return messages[: answers[turn - 1] + 1]


def _numbers(values: Any, responses: Any, column: str) -> list[float]:
    fit = isinstance(values, list) and isinstance(responses, list) and len(values) == len(responses)
    require(fit, f"`{column}` must be a list with a number for each response")
    return [number(value, column) for value in values]


def _every_two(row: Row, source: Source, responses: list[Any], ratings: list[float]) -> Iterator[Comparison]:
    require(len(responses) <= MAX_RESPONSES, f"the row has over {MAX_RESPONSES} rated responses")
    if len(responses) < 2:
        source.tally.dropped["rows whose prompt has no other response"] += 1
    for (one, high), (other, low) in combinations(zip(responses, ratings, strict=True), 2):
        first, second = source.sides(row, [one, other])
        yield Comparison(first, second, high - low, high - low)


def _gathered(sample: Callable[[Row], Sample], tally: Tally, rows: Iterable[Row]) -> Iterator[Row]:
    """Yields one row per prompt, holding all of that prompt's rows from anywhere in the file. Sorting is on disk."""

    def records() -> Iterator[tuple[str, str, str]]:
        for row in rows:
            with row.blamed():
                try:
                    yield json.dumps(sample(row).context), row.where, json.dumps(row.fields, default=str)
                except NoPrompt:
                    tally.dropped["with no prompt"] += 1

    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (prompt, place, fields)")
        database.executemany("INSERT INTO rows VALUES (?, ?, ?)", records())
        ordered = database.execute("SELECT * FROM rows ORDER BY min(rowid) OVER (PARTITION BY prompt), rowid")
        for _, found in groupby(ordered, key=lambda record: record[0]):
            group = [Row(where, json.loads(fields)) for _, where, fields in islice(found, MAX_RESPONSES + 1)]
            require(
                len(group) <= MAX_RESPONSES, f"{group[0].where}: its prompt has over {MAX_RESPONSES} rated responses"
            )
            if len(group) == 1:
                tally.dropped["rows whose prompt has no other response"] += 1
            yield Row(group[0].where, group[0].fields | {"rows": group})
