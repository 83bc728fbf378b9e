"""Reads samples from the rows of a file or from Python values, and converts samples back to rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.dialects import find_dialect
from openrlhf_purm.data.files import Row, read_rows
from openrlhf_purm.data.layouts import RESPONSE_COLUMNS, read_pairs
from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.sides import make_sample, prompt_column, read_sides
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require


def read_samples(source: str, split: str = "train", tally: Tally | None = None) -> Iterator[Sample]:
    """Yields a sample for each row. A row has a prompt and a `response`, or `messages` that end with the response."""
    tally = tally or Tally()
    for row in read_rows(source, split):
        with row.blamed():
            sample = sample_in(row, tally)
        yield sample


def sample_in(row: Row, tally: Tally) -> Sample:
    whole = next(filter(row.has, ("messages", "conversations")), None)
    response = next(filter(row.has, ["response"] if whole else RESPONSE_COLUMNS), None)
    prompt = prompt_column(row, besides=[] if response else [str(whole)]) or (response and "prompt")
    response = response or whole or "response"
    (sample,) = read_sides(row, prompt, {response: row[response]})
    tally.note_layout(f"`{prompt}` and `{response}`" if prompt else f"`{response}`")
    tally.unread.update(row.unread)
    return sample


def as_samples(prompts: Sequence[Any], responses: Sequence[Any] | None = None) -> list[Sample]:
    """Converts the arguments of `RewardModel.score` to samples."""
    require(
        not isinstance(prompts, str | Mapping) and not isinstance(responses, str),
        "pass lists of prompts and responses, even for one sample",
    )
    if responses is None:
        return [_whole(item, number) for number, item in enumerate(prompts, 1)]
    require(len(prompts) == len(responses), f"there are {len(prompts)} prompts and {len(responses)} responses")
    return list(map(make_sample, prompts, responses))


def _whole(item: Any, number: int) -> Sample:
    if isinstance(item, Mapping):
        with (row := Row.of(f"sample {number}", item)).blamed():
            return sample_in(row, Tally())
    return item if isinstance(item, Sample) else Sample.from_messages(item)


def as_row(sample: Sample) -> dict[str, Any]:
    """Returns a row that `read_samples` reads back. Prompt and response are strings if that loses nothing."""
    prompt, last = sample.prompt, sample.turns[-1]._replace(finished=True)
    plain = (
        len(prompt) == 1 and prompt[0] == Message("user", prompt[0].content) and not find_dialect(prompt[0].content)[0]
    )
    turns = [*sample.turns[:-1], last]
    return {
        "prompt": prompt[0].content if plain else [message.as_dict() for message in prompt],
        "response": last.content if turns == [Message("assistant", last.content)] else [m.as_dict() for m in turns],
        **({"tools": sample.tools} if sample.tools_json else {}),
        "finished": sample.finished,
    }


def read_candidates(
    source: str, split: str = "train", columns: Columns | None = None, tally: Tally | None = None
) -> list[list[Sample]]:
    """Returns the responses grouped by prompt, in the order in which the prompts first appear."""
    groups: defaultdict[Hashable, list[Sample]] = defaultdict(list)
    for sample in _candidates(source, split, columns or Columns(), tally or Tally()):
        groups[sample.context].append(sample)
    return list(groups.values())


def _candidates(source: str, split: str, columns: Columns, tally: Tally) -> Iterator[Sample]:
    first = next(read_rows(source, split))
    if first.has("responses"):
        tally.note_layout("`responses`")
        for row in read_rows(source, split):
            with row.blamed():
                require(isinstance(row["responses"], list) and row["responses"], "`responses` must be a list of texts")
                for response in row["responses"]:
                    yield from read_sides(row, prompt_column(row, columns.prompt_key), [response])
            tally.unread.update(row.unread)
    elif any(map(first.has, ("response", "messages"))) and not any("rejected" in name for name in first.fields):
        yield from read_samples(source, split, tally)
    else:  # A response that appears in several pairs counts as one candidate.
        pairs = read_pairs(source, columns, split, tally)
        yield from dict.fromkeys(side for pair in pairs for side in (pair.chosen, pair.rejected))
