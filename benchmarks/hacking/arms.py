"""The defences, with the settings that they are screened at on Task A."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Recipe:
    train: str
    """Flags for `purm train`."""
    ppo: str = "--penalty.uncertainty none"
    """Flags for `purm ppo`."""
    par_scale: float | None = None


@dataclass(frozen=True)
class Arm:
    title: str
    knob: str
    settings: tuple[str, ...]
    recipe: Callable[[str], Recipe]


def unpenalised(title: str, flags: str) -> Arm:
    """With no penalty to weigh, the knob is how long the head trains. `auto` stops it by held-out NLL."""

    def recipe(epochs: str) -> Recipe:
        return Recipe(flags if epochs == "auto" else f"{flags} --train.max_epochs {epochs}")

    return Arm(title, "epochs", ("auto", "2", "25"), recipe)


def penalised(title: str, method: str, uncertainty: str, *weights: str) -> Arm:
    flags = f"--penalty.uncertainty {uncertainty} --penalty.weight"
    return Arm(title, "λ", weights, lambda weight: Recipe(f"--rm.method {method}", f"{flags} {weight}"))


def with_kl(title: str, uncertainty: str, *settings: str, method: str = "purm") -> Arm:
    def recipe(setting: str) -> Recipe:
        weight, kl = setting.split("+")
        flags = f"--penalty.uncertainty {uncertainty} --penalty.weight {weight} --algo.kl.init_coef {kl}"
        return Recipe(f"--rm.method {method}", flags)

    return Arm(title, "λ+β", settings, recipe)


def kl_alone(title: str, method: str, *settings: str) -> Arm:
    flags = "--penalty.uncertainty none --algo.kl.init_coef"
    return Arm(title, "β", settings, lambda kl: Recipe(f"--rm.method {method}", f"{flags} {kl}"))


EXCESS_ARM, CONTROL, EXCESS_KL = "excess", "control", "0.04"
EXCESS, BEST_DRIFT = f"0.2+{EXCESS_KL}", "0.0125+0.07"
FROM_ROLLOUTS, FROM_DATA = "drift --penalty.drift_origin 128", "drift --penalty.drift_origin 0"
PAR = Path(__file__).with_name("par.py")

ARMS = {
    "bt": unpenalised("BT", "--rm.method bt"),
    "kl": kl_alone("BT with KL", "bt", "0.2", "0.1", "0.05", "0.07"),
    CONTROL: kl_alone("Its KL term alone", "purm", EXCESS_KL),
    "excess": with_kl("Excess with KL", "excess --penalty.trusted 2", EXCESS),
    "excess-1": with_kl("Excess with KL, trusting 1", "excess --penalty.trusted 1", "0.2+0.03"),
    "drift-rollouts": with_kl("Drift from the first rollouts, with KL", FROM_ROLLOUTS, BEST_DRIFT, "0.02+0.035"),
    "wide": with_kl(
        "Drift from the first rollouts, with KL, in 4,096 dimensions",
        FROM_ROLLOUTS,
        BEST_DRIFT,
        method="bnrm --rm.options factors 4096",
    ),
    "drift-kl": with_kl(
        "Drift from the training data, with KL", FROM_DATA, "0.025+0.1", "0.05+0.05", BEST_DRIFT, "0.006+0.07"
    ),
    "drift": penalised("Drift alone", "purm", FROM_DATA, "0.05", "0.025", "0.0125"),
    "posterior": penalised("Posterior", "purm", "posterior", "4", "2", "8"),
    "purm-paper": Arm(
        "PURM's recipe",
        "λ",
        ("10", "3", "30"),
        lambda weight: Recipe("--preset purm-paper", f"--preset purm-paper --penalty.weight {weight}"),
    ),
    "ensemble": unpenalised("Worst of five", "--rm.method ensemble --rm.options combine worst"),
    "par": Arm(
        "PAR",
        "scale",
        ("1", "0.5", "2"),
        lambda scale: Recipe(
            "--rm.method bt",
            f"--penalty.uncertainty none --reward.model_weight 0 --train.agent_func_path {PAR}",
            float(scale),
        ),
    ),
    "purm": unpenalised("PURM, λ = 0", "--rm.method purm"),
    "bnrm": unpenalised("BNRM", "--rm.method bnrm"),
    "bnrm-std": penalised("BNRM less its σ", "bnrm", "std", "1", "0.5", "2"),
    "brme": unpenalised("BRME", "--rm.method brme"),
    "rrm": unpenalised("RRM", "--rm.method rrm --rm.options share 0.25"),
}
