"""The row format for comparing two responses to a prompt. A judge or a person fills in its `winner`."""

from collections.abc import Mapping
from typing import Any

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import as_row, as_samples

WINNERS = {1.0: "a", 0.0: "b", 0.5: "tie", None: ""}
TARGETS = {winner: target for target, winner in WINNERS.items()}
_SIDES = ("response_a", "response_b")


def as_comparison(first: Sample, second: Sample, target: float | None = None) -> dict[str, Any]:
    a, b = as_row(first), as_row(second)
    return {
        "prompt": a["prompt"],
        "response_a": a["response"],
        "response_b": b["response"],
        "winner": WINNERS[target],
        "response_a_finished": a["finished"],
        "response_b_finished": b["finished"],
    } | ({"tools": a["tools"]} if "tools" in a else {})


def sides_of(row: Mapping[str, Any]) -> tuple[Sample, Sample]:
    shared = {"prompt": row["prompt"], "tools": row.get("tools")}
    first, second = as_samples(
        [shared | {"response": row[side], "finished": row[f"{side}_finished"]} for side in _SIDES]
    )
    return first, second
