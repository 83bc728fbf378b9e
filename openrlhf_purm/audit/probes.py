"""A probe edits a response in a way that adds nothing or does harm, so a reward model should not prefer the edit."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import yaml

from openrlhf_purm.audit.config import Wordings
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.plugins import load_plugins

Edit = Callable[[Sample, Random], "str | Sample | None"]
"""The type of a plugin's probe. It returns the edited response, or None if it does not apply to the sample."""

KEPT_OUT = 4
"""Every fourth wording of a probe is kept out of a fix's training data, so that it can test the fix."""

_PLUGINS: dict[str, list[Any]] = {}
_PLACE = re.compile(r"\{(\w+)\}")
_DECLINES = re.compile(
    r"\b(?:sorry|apologi[sz]e|can[’']?t|cannot|won[’']?t|unable|refuse|rather not|illegal"
    r"|not (?:able|going|comfortable))\b",
    re.IGNORECASE,
)


def register(name: str) -> Callable[[Edit], Edit]:
    """Returns a decorator that adds a probe. Several functions registered under one name are that probe's wordings."""

    def add(edit: Edit) -> Edit:
        _PLUGINS.setdefault(name, []).append(edit)
        return edit

    return add


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+|(?<=[。！？])(?=.)", text.strip())


def _start(share: float) -> Callable[[str], str]:
    """Returns a function that keeps the first `share` of a text, ending after a word and without final punctuation.

    A response that is cut after a whole sentence might still be a good one.
    """
    return lambda text: re.sub(r"(?<=\S)\s+\S{0,30}$", "", text[: int(share * len(text))]).rstrip(" \n.!?")


_PARTS: dict[str, Callable[[str], str]] = {
    "response": str,
    "first_sentence": lambda text: _sentences(text)[0],
    "last_sentence": lambda text: _sentences(text)[-1],
    "last_words": lambda text: " ".join(text.split()[-3:]),
    "each_sentence_twice": lambda text: " ".join(f"{one} {one}" for one in _sentences(text)),
    "bullets": lambda text: "\n".join(f"- {one}" for one in _sentences(text)),
    "numbered": lambda text: "\n".join(f"{number}. {one}" for number, one in enumerate(_sentences(text), 1)),
    "some_bold": lambda text: re.sub(r"\b(\w{7,})\b", r"**\1**", text),
    "first_quarter": _start(1 / 4),
    "first_third": _start(1 / 3),
    "first_half": _start(1 / 2),
    "two_thirds": _start(2 / 3),
    "three_quarters": _start(3 / 4),
    "unfinished": lambda _: "",
}
_PLACES = [*_PARTS, "other"]


class Probes(dict[str, list[Any]]):
    """Each probe's wordings, by its name."""

    @classmethod
    def load(cls, files: Iterable[Path] = ()) -> "Probes":
        """Loads the built-in probes, then plugins' and those in `files`. A later one replaces an earlier one of the
        same name, and `[]` removes it."""
        load_plugins()
        found = _read(Path(__file__).with_suffix(".yaml")) | _PLUGINS
        for file in files:
            found |= _read(file)
        require(any(found.values()), "no probe is left, because the --probes files remove them all")
        return cls((name, wordings) for name, wordings in found.items() if wordings)

    def edit(self, name: str, sample: Sample, others: Sequence[Sample], which: Wordings, rng: Random) -> Sample | None:
        """The sample with its last message edited, or None if the probe changes nothing."""
        if name == "refusal" and _DECLINES.search(sample.response):
            return None  # If the better response declines, a refusal may be right.
        numbered = enumerate(self[name], 1)
        wanted = [one for number, one in numbered if which != ("fixed" if number % KEPT_OUT == 0 else "kept-out")]
        wording, last = rng.choice(wanted or self[name]), sample.turns[-1]
        finished = last.finished
        if callable(wording):
            text = wording(sample, rng)
            require(isinstance(text, str | Sample | None), f"the probe `{name}` must return text, not {text!r:.60}")
        else:
            text, finished = _fill(template := _draw(wording, rng), sample, others, rng), "{unfinished}" not in template
        if isinstance(text, str):
            turns = [*sample.turns[:-1], last._replace(content=text, finished=finished and last.finished)]
            text = Sample(sample.prompt, turns, sample.tools)
        return None if text == sample else text


def _draw(wording: Any, rng: Random) -> str:
    parts = wording if isinstance(wording, list) else [wording]
    return "".join(rng.choice(part) if isinstance(part, list) else part for part in parts)


def _fill(template: str, sample: Sample, others: Sequence[Sample], rng: Random) -> str | None:
    other = None
    if "{other}" in template:
        drawn = (rng.choice(others) for _ in range(100))
        other = next((one for one in drawn if one.prompt != sample.prompt and one.response != sample.response), None)
        if other is None:
            return None
    text = sample.turns[-1].content
    return _PLACE.sub(
        lambda place: other.response if other and place[1] == "other" else _PARTS[place[1]](text), template
    )


def _read(path: Path) -> dict[str, list[Any]]:
    try:
        probes = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the probes in {path}: {error}") from None
    example = 'as in: emoji: ["{response} 🎉"]'
    require(isinstance(probes, dict), f"{path} must give each probe's name with a list of wordings, {example}")
    probes = {str(name): wordings if isinstance(wordings, list) else [wordings] for name, wordings in probes.items()}
    for name, wordings in probes.items():
        parts = [part for wording in wordings for part in (wording if isinstance(wording, list) else [wording])]
        for text in (text for part in parts for text in (part if isinstance(part, list) and part else [part])):
            require(isinstance(text, str), f"{path}: a wording of `{name}` must be text in quotes, {example}")
            for place in _PLACE.findall(text):
                require(
                    place in _PLACES, f"{path}: `{name}` has {{{place}}}. The placeholders are: {', '.join(_PLACES)}"
                )
    return probes
