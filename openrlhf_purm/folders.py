"""Protects output folders from being overwritten by mistake.

A command locks its output folder, replaces only earlier output of the same kind, and never replaces its own input.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from openrlhf_purm.disk import CONFIG_FILE, locked
from openrlhf_purm.errors import UserError, require

CALIBRATION_FILE = "calibration.safetensors"
CORRECTION_FILE = "correction.safetensors"
LABELS_FILE = "judge_labels.jsonl"
REPAIRED_FOLDER = "repaired_reward"
RUN_FILE = "run.json"
BEST_FILE = "best.json"
DEMO_FILE = ".purm-demo"

_MODEL_FILES = (
    *(CONFIG_FILE, "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


@dataclass(frozen=True)
class Output:
    """One kind of output folder, such as a reward model or a PPO run."""

    title: str
    marker: str | None
    """A file whose presence shows that this package wrote the files matching `names`."""
    names: tuple[str, ...]
    """Glob patterns for everything that the command may write, replace or delete in the folder."""

    def is_in(self, folder: Path) -> bool:
        return bool(self.marker and (folder / self.marker).exists())

    def covers(self, folder: Path, path: Path) -> bool:
        folder, path = folder.resolve(), path.resolve()
        return path.is_relative_to(folder) and any(
            map(Path(*path.relative_to(folder).parts[:1] or "_").match, self.names)
        )


REWARD_MODEL = Output("a reward model", CALIBRATION_FILE, (*_MODEL_FILES, CALIBRATION_FILE, CORRECTION_FILE))
EXPORT = Output("an exported classifier", None, _MODEL_FILES)
POLICY = Output("an exported policy", None, (*_MODEL_FILES, "generation_config.json", "adapter_*"))
PPO_RUN = Output(
    "a PPO run",
    RUN_FILE,
    (
        *(RUN_FILE, "samples.jsonl", "evaluations.jsonl", "steps.jsonl", "best", "tensorboard"),
        *(LABELS_FILE, REPAIRED_FOLDER),
        *(*_MODEL_FILES, "generation_config.json", "adapter_config.json", "adapter_model.*"),
    ),
)
_TASK_FILES = ("pairs.jsonl", "prompts.jsonl", "held_out.jsonl", "gold.py", "ppo.yaml")
DEMO = Output("a demo", DEMO_FILE, (*_TASK_FILES, "proxy*", "no-penalty*", "penalty*", "report.html"))
_OWNERS = (REWARD_MODEL, PPO_RUN)


def check(folder: Path, output: Output, inputs: Iterable[str | Path] = ()) -> None:
    """Raises an error if writing `output` to the folder would destroy other files. It changes nothing on disk."""
    for other in _OWNERS:
        require(other is output or not other.is_in(folder), f"{folder} holds {other.title}. Choose another folder")
    keep_inputs(inputs, lambda path: output.covers(folder, path))
    # If a first save was killed during its final renames, some of the model's files are in the folder and the rest are
    # still in `.saving`. Those files are ours, so they may be replaced.
    if not output.is_in(folder) and not (output.marker and (folder / ".saving" / output.marker).exists()):
        found = sorted({path.name for name in output.names for path in folder.glob(name)})
        require(
            not found,
            f"{folder} holds {', '.join(found[:3])}, which would be replaced, and it is not {output.title} of ours. "
            "Choose another folder",
        )


def keep_inputs(inputs: Iterable[str | Path], is_replaced: Callable[[Path], bool]) -> None:
    for path in map(Path, inputs):
        require(
            not (os.path.exists(path) and is_replaced(path)),  # noqa: PTH110
            f"{path} is an input of this command, and the command would replace it. Move it, or write elsewhere",
        )


@contextmanager
def claim(folder: Path, output: Output, inputs: Iterable[str | Path] = ()) -> Iterator[None]:
    """Locks and checks an output folder until the block ends. The thread that holds it may claim it again."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    with locked(folder):
        check(folder, output, inputs)
        yield


@contextmanager
def claim_model(folder: Path, overwrite: bool, flag: str, inputs: Iterable[str | Path] = ()) -> Iterator[None]:
    """Claims a folder for a reward model. `flag` names the overwrite flag to suggest if the folder already has one."""
    with claim(folder, REWARD_MODEL, inputs):
        require(
            overwrite or not (folder / CONFIG_FILE).exists(),
            f"{folder} already holds a model. Choose another folder, or pass {flag}",
        )
        yield


def check_file(path: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Raises an error if writing to `path` would replace an input, or a file that belongs to a run or a model."""
    keep_inputs(inputs, lambda given: given.resolve() == path.resolve())
    for folder in path.resolve().parents:
        for owner in filter(lambda owner: owner.is_in(folder), _OWNERS):
            require(not owner.covers(folder, path), f"{path} is part of {owner.title}. Choose another file")


def check_page(path: Path, flag: str, inputs: Iterable[str | Path] = ()) -> None:
    check_file(path, inputs)
    require(
        path.suffix.lower() in (".html", ".htm") or not path.is_file(),
        f"{path} exists and is not a web page, so it is not replaced. Choose another {flag}",
    )
