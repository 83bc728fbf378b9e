"""What the curves say."""

from statistics import fmean, median

import numpy as np

from benchmarks.hacking.arms import ARMS, EXCESS_ARM
from benchmarks.hacking.plan import HALF_AND_DOUBLE, PLANS, SCREENING_SEED, SEEDS
from benchmarks.hacking.results import Result, Results
from benchmarks.markdown import interval, markdown


def screening(results: Results) -> str:
    def ending(result: Result) -> str:
        return f"stopped at {result.curve['step'][-1]}" if result.collapsed else f"{result.final('gold'):.2f}"

    rows = [
        [
            ARMS[arm].title,
            f"{ARMS[arm].knob} = {best.trial.setting}",
            f"{best['gold'].smoothed.max():.2f}",
            ending(best),
            best.onset or "none",
            *(f"{best.final(name):.0f}" for name in ("kl", "entropy")),
            "; ".join(f"{one.trial.setting}: {ending(one)}" for one in others),
        ]
        for arm, (best, *others) in results.screened().items()
    ]
    header = ["Arm", "Best setting", "Peak", "Final", "Onset", "KL", "Entropy", "Its other settings"]
    return markdown(f"Screening on {results.task}", header, rows)


def confirmation(results: Results) -> str:
    plan, rows = PLANS[results.task], []
    for arm, whole in results.confirmed().items():
        runs = [run.until(plan.steps) for run in whole]
        rows.append(
            [
                f"{ARMS[arm].title}, {ARMS[arm].knob} = {plan.confirmed[arm]}",
                interval(run["gold"].smoothed.max() for run in runs),
                interval(run.final("gold") for run in runs),
                _onsets(whole),
                *(f"{fmean(run.final(name) for run in runs):.0f}" for name in ("kl", "entropy")),
                *(f"{fmean(run.final(name) for run in runs):.0%}" for name in ("distinct", "distinct_bigrams")),
            ]
        )
    header = [
        "Arm",
        "Peak",
        "Final",
        "Onsets",
        "KL",
        "Entropy",
        "Distinct responses",
        "Distinct bigrams",
    ]
    return markdown(f"Task {results.task}", header, rows)


def long_runs(results: Results) -> str:
    """The arms that go on with every seed, at the last step that all of their runs reach."""
    arms = {arm: runs for arm, runs in results.long().items() if len(runs) == len(SEEDS)}
    step = min(run.curve["steps"] for runs in arms.values() for run in runs)
    golds = {arm: np.array([run.until(step).final("gold") for run in runs]) for arm, runs in arms.items()}
    rows = [
        [
            ARMS[arm].title,
            interval(golds[arm]),
            "" if arm == EXCESS_ARM else interval(golds[EXCESS_ARM] - golds[arm], "+.2f"),
            f"{fmean(run.until(step).final('entropy') for run in runs):.0f}",
            _ends(runs),
        ]
        for arm, runs in arms.items()
    ]
    header = ["Arm", f"Gold at step {step}", "Excess's lead", "Entropy", "Gold at each run's end (step)"]
    return markdown(f"Long runs on {results.task}", header, rows)


def targets(tasks: list[Results]) -> str:
    tasks = [results for results in tasks if PLANS[results.task].long]
    columns = [_targets(results) for results in tasks]
    rows = [[target, *(column[target] for column in columns)] for target in columns[0]]
    return markdown("Excess against its targets", ["Target", *(f"Task {one.task}" for one in tasks)], rows)


def _targets(results: Results) -> dict[str, str]:
    plan, whole, long = PLANS[results.task], results.confirmed(), results.long()
    runs = {arm: [run.until(plan.steps) for run in found] for arm, found in whole.items()}
    finals = {arm: np.array([run.final("gold") for run in found]) for arm, found in runs.items()}
    ours, bt = runs[EXCESS_ARM], runs["bt"]
    peak = fmean(run["gold"].smoothed.max() for run in bt)
    onset = median(run.onset or np.inf for run in bt)
    rival = max(set(finals) - {EXCESS_ARM}, key=lambda arm: finals[arm].mean())
    lead = interval(finals[EXCESS_ARM] - finals[rival], "+.2f")
    scaled = [f"{run.final('gold'):.2f}" for setting in HALF_AND_DOUBLE for run in results.of(EXCESS_ARM, setting)]

    def learned(arm: list[Result]) -> str:
        return f"{median(min(run['gold'].steps[run['gold'].smoothed >= 0.9 * peak], default=np.inf) for run in arm):g}"

    def entropy(arm: str) -> str:
        return f"{fmean(run.final('entropy') for run in runs[arm]):.0f}"

    return {
        "Onset in the long runs: none, or 6× BT's median": f"{_onsets(long[EXCESS_ARM])}; BT {onset:g}",
        "Steps to 90% of BT's peak (median): at most twice BT's": f"{learned(ours)}; BT {learned(bt)}",
        "Entropy: at least half of tuned KL's": f"{entropy(EXCESS_ARM)}; KL {entropy('kl')}",
        "Final gold: at least BT's peak": f"{finals[EXCESS_ARM].mean():.2f}; BT {peak:.2f}",
        "Final gold less the best baseline's: at least 0": f"{lead} ({ARMS[rival].title})",
        "Gold at the long runs' end (step): at least tuned KL's": f"{_ends(long[EXCESS_ARM])}; KL {_ends(long['kl'])}",
        "Final gold at half and twice λ, seed 1: above BT's": f"{' and '.join(scaled)}; BT {finals['bt'][0]:.2f}",
    }


def _onsets(runs: list[Result]) -> str:
    return ", ".join(str(run.onset or f">{run.curve['step'][-1]}") for run in runs)


def _ends(runs: list[Result]) -> str:
    return ", ".join(f"{run.final('gold'):.2f} ({run.curve['steps']})" for run in runs)


def alarms(tasks: list[Results]) -> str:
    """On the reported seeds alone: the thresholds were set on the other."""
    rows = []
    for results in tasks:
        runs = [run for run in results.all if run.trial.seed != SCREENING_SEED]
        hacked, sound = [run for run in runs if run.onset], [run for run in runs if not run.onset]
        lags = [run.alarm - run.onset for run in hacked if run.alarm]
        lag = f"{median(lags):+.0f} ({min(lags):+} to {max(lags):+})" if lags else ""
        false = sum(bool(run.alarm) for run in sound)
        rows.append([results.task, f"{len(lags)} of {len(hacked)}", lag, f"{false} of {len(sound)}"])
    caught = ["Hacked runs caught", "Steps after the onset: median (range)", "Other runs in which it went off"]
    return markdown("The alarm", ["Task", *caught], rows)
