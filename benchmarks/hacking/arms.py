"""The defences. On Task A each gets three or four tries at its knob. The default is `drift-kl`'s best, re-centred."""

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


def drift_with_kl(title: str, origin: int, *settings: str, method: str = "purm") -> Arm:
    def recipe(setting: str) -> Recipe:
        weight, kl = setting.split("+")
        flags = f"--penalty.drift_origin {origin} --penalty.weight {weight} --algo.kl.init_coef {kl}"
        return Recipe(f"--rm.method {method}", f"--penalty.uncertainty drift {flags}")

    return Arm(title, "λ+β", settings, recipe)


DEFAULT = "0.0125+0.07"
PAR = Path(__file__).with_name("par.py")

ARMS = {
    "bt": unpenalised("BT", "--rm.method bt"),
    "kl": Arm(
        "BT with KL",
        "β",
        ("0.2", "0.1", "0.05", "0.07"),
        lambda kl: Recipe("--rm.method bt", f"--penalty.uncertainty none --algo.kl.init_coef {kl}"),
    ),
    "default": drift_with_kl("The default", 128, DEFAULT),
    "wide": drift_with_kl("The default in 4,096 dimensions", 128, DEFAULT, method="bnrm --rm.options factors 4096"),
    "drift-kl": drift_with_kl(
        "Drift from the training data, with KL", 0, "0.025+0.1", "0.05+0.05", "0.0125+0.07", "0.006+0.07"
    ),
    "drift": penalised("Drift alone", "purm", "drift --penalty.drift_origin 0", "0.05", "0.025", "0.0125", "0.006"),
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
