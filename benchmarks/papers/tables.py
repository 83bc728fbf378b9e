"""The benchmark's tables. A figure is the mean of three seeds, and its interval is a 95% bootstrap over prompts."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.markdown import markdown
from benchmarks.papers.runs import FOREIGN, SPOILED, Lab, Result, Run
from openrlhf_purm.metrics import auroc, calibration_error, correlation, interval, wins

DATA = ("hh-helpful", "arguments")
FROZEN_METHODS = {
    "BT": ("bt", ()),
    "PURM": ("purm", ()),
    "BNRM": ("bnrm", ()),
    "Margin": ("margin", ()),
    "Label smoothing": ("label-smoothing", ()),
    "Five heads, mean": ("heads", ()),
    "Five heads, worst": ("heads", (("combine", "worst"),)),
    "Five heads, variance": ("heads", (("combine", "variance"),)),
    "BRME": ("brme", ()),
    "RRM": ("rrm", ()),
    "InfoRM": ("inform", ()),
}
QUALITY = ("Accuracy", "Against BT", "NLL", "ECE")
KINDS = {
    "Posterior (PURM)": ("purm", "posterior"),
    "Posterior (BT)": ("bt", "posterior"),
    "Posterior (BNRM)": ("bnrm", "posterior"),
    "PURM's overlap": ("purm", "overlap"),
    "PURM's σ": ("purm", "std"),
    "BNRM's σ": ("bnrm", "std"),
    "Five heads' σ": ("heads", "std"),
    "Length alone": ("bt", "length"),
}


def over_seeds(results: list[Result], figure: Callable[[Result], float | Tensor | None]) -> float:
    return fmean(float(figure(result) or 0) for result in results)


def correct(results: list[Result]) -> Tensor:
    return torch.stack([wins(result["gap"]) for result in results]).mean(0)


def with_interval(values: Tensor, groups: Tensor, sign: str = "") -> str:
    low, high = interval(values, groups)
    return f"{values.mean():{sign}.3f} ({low:{sign}.3f}, {high:{sign}.3f})"


def quality(results: list[Result], baseline: list[Result]) -> list[object]:
    groups = results[0]["group"]
    return [
        with_interval(correct(results), groups),
        "" if results is baseline else with_interval(correct(results) - correct(baseline), groups, "+"),
        with_interval(-torch.stack([result["log_prob"] for result in results]).mean(0), groups),
        over_seeds(results, lambda result: calibration_error(result["log_prob"].exp())),
    ]


def comparison(lab: Lab, title: str, runs: dict[str, Run]) -> str:
    tuned = {name: lab.tuned(run) for name, run in runs.items()}
    results = {name: lab.seeds(run) for name, run in tuned.items()}
    test = lab.pairs(runs["BT"].data, "test")
    longer = wins(torch.tensor([len(pair.chosen.response) - len(pair.rejected.response) for pair in test])).mean()
    rows = [[name, f"{tuned[name].lr:g}", *quality(found, results["BT"])] for name, found in results.items()]
    return markdown(title, ["Method", "Rate", *QUALITY], [*rows, ["The longer wins", "", float(longer), "", "", ""]])


def methods(lab: Lab) -> str:
    def runs(data: str) -> dict[str, Run]:  # HH has no ratings, so no margins.
        return {
            name: Run(data, *how) for name, how in FROZEN_METHODS.items() if (data, name) != ("hh-helpful", "Margin")
        }

    return "\n".join(comparison(lab, f"Frozen heads on {data}", runs(data)) for data in DATA)


def finetuned(lab: Lab) -> str:
    names = ("BT", "PURM", "BNRM", "GRM", "GRM-BNRM")
    runs = {name: Run("hh-helpful", name.lower(), finetune=True) for name in names}
    return comparison(lab, "Pythia-14M fine-tuned on hh-helpful", runs)


def little_data(lab: Lab) -> str:
    rows = []
    for data in DATA:
        for share in (0.1, 1.0):
            bt, bnrm = (lab.seeds(replace(lab.tuned(Run(data, method)), share=share)) for method in ("bt", "bnrm"))
            difference = with_interval(correct(bnrm) - correct(bt), bt[0]["group"], "+")
            rows.append([data, f"{share:.0%}", float(correct(bt).mean()), float(correct(bnrm).mean()), difference])
    return markdown("BNRM against BT with less data", ["Data", "Pairs", "BT", "BNRM", "Difference"], rows)


def sensitivity(lab: Lab) -> str:
    settings = {
        "η = 1e-5, Gamma(1, 1), K = 1024": (),
        "η = 1e-3": (("eta", 1e-3),),
        "η = 0.1": (("eta", 0.1),),
        "Gamma(0.1, 1)": (("alpha", 0.1),),
        "Gamma(0.1, 1) and η = 0.1": (("alpha", 0.1), ("eta", 0.1)),
        "K = 64": (("factors", 64),),
        "K = 256": (("factors", 256),),
    }
    base, rows = lab.tuned(Run("hh-helpful", "bnrm")), []
    for name, options in settings.items():
        results = lab.seeds(replace(base, options=options))
        nll = over_seeds(results, lambda result: -result["log_prob"].mean())
        active, used = (fmean(float(result[key]) for result in results) for key in ("active", "used"))
        rows.append([name, float(correct(results).mean()), nll, f"{active:.0%}", round(used)])
    return markdown(
        "BNRM's settings, on hh-helpful", ["Setting", "Accuracy", "NLL", "θ above zero", "Factors used"], rows
    )


def relative(key: str) -> Callable[[Result], Tensor]:
    return lambda result: result[f"test/{key}"].mean() / result["test/reward"].std()


def noise(lab: Lab) -> str:
    figures = {
        "PURM's accuracy": ("purm", lambda result: wins(result["gap"]).mean()),
        "Mean overlap": ("purm", lambda result: result["test/overlap within"].mean()),
        "PURM's σ": ("purm", relative("std")),
        "BNRM's σ": ("bnrm", relative("std")),
        "Five heads' σ": ("heads", relative("std")),
        "Posterior (PURM)": ("purm", relative("posterior")),
    }
    shares, rows = (0.0, 0.1, 0.2, 0.3), []
    for data in DATA:
        for name, (method, figure) in figures.items():
            if (data, method) == ("arguments", "bnrm"):  # The slowest runs by far.
                continue
            runs = (replace(lab.tuned(Run(data, method)), flipped=share) for share in shares)
            rows.append([data, name, *(over_seeds(lab.seeds(run), figure) for run in runs)])
    title = "Flipped labels (σ and posterior in standard deviations of the test rewards)"
    return markdown(title, ["Data", "Figure", *(f"{share:.0%}" for share in shares)], rows)


def disagreement(lab: Lab) -> str:
    def of_pairs(kind: str) -> Callable[[Result], float | None]:
        return lambda result: correlation(result[f"test/{kind}"][result["pairs"]].norm(dim=1), 1 - result["margin"])

    rows = [
        [name, over_seeds(lab.seeds(lab.tuned(Run("arguments", method))), of_pairs(kind))]
        for name, (method, kind) in KINDS.items()
    ]
    close = over_seeds(
        lab.seeds(lab.tuned(Run("arguments", "bt"))), lambda r: correlation(-r["gap"].abs(), 1 - r["margin"])
    )
    header = ["Uncertainty of a pair", "Correlation with the voters' disagreement"]
    return markdown("Split votes in arguments", header, [*rows, ["A small gap in BT's reward", close]])


def foreign(lab: Lab) -> str:
    def against(part: str, kind: str) -> Callable[[Result], float]:
        return lambda result: auroc(result[f"test/{kind}"], result[f"{part}/{kind}"])

    def table(data: str) -> str:
        rows = []
        for name, (method, kind) in KINDS.items():
            results = lab.seeds(lab.tuned(Run(data, method)))
            rows.append([name, *(over_seeds(results, against(part, kind)) for part in FOREIGN + SPOILED)])
        return markdown(f"AUROC against held-out prompts, trained on {data}", ["Uncertainty", *FOREIGN, *SPOILED], rows)

    return "\n".join(map(table, DATA))


ALL = {table.__name__: table for table in (methods, finetuned, little_data, sensitivity, noise, disagreement, foreign)}
