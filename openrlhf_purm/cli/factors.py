"""`purm factors`."""

import json
import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.table import table
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.folders import claim_model
from openrlhf_purm.model.config import RuntimeConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Shows a BNRM model's factors, splits a reward by factor, or saves the model with some factors changed."""

    rm: Positional[str]
    """A BNRM reward model."""
    pairs: Positional[str | None] = None
    """Pairs like those that the model was trained on. They are used to measure the factors and to recalibrate."""
    max_pairs: int = 20_000
    """The most pairs to read."""
    top: int = 15
    """How many factors to show in the table."""
    json: bool = False
    """Print every factor as JSON instead."""
    prompt: str = ""
    """The prompt of --response."""
    response: str | None = None
    """Show how much each factor contributes to this response's reward."""
    off: tuple[int, ...] = ()
    """Factors to switch off."""
    off_length: float | None = None
    """Switch off each factor whose absolute correlation with response length is above this."""
    scale: dict[int, float] = field(default_factory=dict)
    """Rescale factors' weights, given as FACTOR MULTIPLIER …."""
    prune: bool = False
    """Remove the factors that have no weight."""
    out: Path | None = None
    """Where the changed and recalibrated model goes."""
    overwrite: bool = False
    """Replace an existing reward model in --out."""
    data: Columns = field(default_factory=Columns)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "factors", argv)
    edits = bool(flags.off or flags.scale or flags.prune or flags.off_length is not None)
    require(edits == bool(flags.out), "--out goes with --off, --off_length, --scale or --prune")
    require(
        flags.pairs or not edits, "a changed model must be recalibrated, so give a file of pairs after the model's path"
    )
    pairs = []
    if flags.pairs:
        pairs = list(islice(read_pairs(flags.pairs, flags.data, tally=(tally := Tally())), flags.max_pairs))
        log.info(tally.reading)
    with claim_model(flags.out, flags.overwrite, "--overwrite", [str(flags.pairs)]) if flags.out else nullcontext():
        yield from _run(flags, pairs)


def _run(flags: Flags, pairs: list[Pair]) -> Iterator[object]:
    from openrlhf_purm.evaluation.factors import Factors, length_correlations
    from openrlhf_purm.model.card import public_name
    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.training.calibrate import fit_calibration
    from openrlhf_purm.training.states import states_and_samples

    model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward)
    require(not model.correction, f"{flags.rm} was repaired, so its reward is no longer the sum of its factors")
    factors = Factors(model)
    factors.reweigh(flags.scale | dict.fromkeys(flags.off, 0))
    states, samples = states_and_samples(model, pairs) if pairs else (None, [])
    if flags.out and states:
        if flags.off_length is not None:
            tied = length_correlations(samples, model.predict(states.states).features).abs() > flags.off_length
            log.info(f"switching off {int((tied & (factors.weights > 0)).sum())} factors that correlate with length")
            factors.reweigh(dict.fromkeys(tied.nonzero()[:, 0].tolist(), 0))
        if flags.prune:
            factors.prune()
        fit_calibration(model, states)
        model.facts = {"base": public_name(flags.rm)}  # Its earlier accuracy no longer holds.
        model.save_pretrained(flags.out, overwrite=True)
        log.info(f"saved {flags.out}")

    if flags.response is not None:
        split = factors.explain(make_sample(flags.prompt, flags.response))
        yield json.dumps(split, indent=2) if flags.json else _split_table(split, flags.top)
    else:
        found = factors.describe(samples, model.predict(states.states).features if states else None)
        yield json.dumps(found, indent=2, ensure_ascii=False) if flags.json else _factor_table(found, flags.top)


def _split_table(split: dict[str, Any], top: int) -> str:
    rows = [["factor", "part"], *([str(one["factor"]), one["part"]] for one in split["parts"][:top])]
    return table([*rows, ["others", sum((one["part"] for one in split["parts"][top:]), 0.0)], ["mean", split["mean"]]])


def _factor_table(found: dict[str, Any], top: int) -> str:
    title = f"{found['alive']:,} of {found['factors']:,} factors have a weight"
    rows = [dict(row, factor=str(row["factor"]), weight=f"{row['weight']:.3g}") for row in found["each"][: max(1, top)]]
    if "used" in found:
        title += (
            f", {found['used']:,} of them are ever active, and {found['main']:,} carry 90% of the reward's variance"
        )
        title += f". Of their θ, {found['sparsity']:.0%} is zero"
        for row in rows:
            row["top example"] = repr(row.pop("examples")[0][:60])
    return f"{title}\n{table([list(rows[0]), *(list(row.values()) for row in rows)])}"
