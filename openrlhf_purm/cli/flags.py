"""Reads a command's flags into its dataclass: first a preset's, then a config file's, then the command line's."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tyro
import yaml

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.plugins import add_plugin

T = TypeVar("T")

PRESETS = yaml.safe_load((Path(__file__).parent / "presets.yaml").read_bytes())


def parse(schema: type[T], command: str, argv: list[str], preset_part: str | None = None) -> T:
    return _parse(schema, command, argv, preset_part, return_unknown_args=False)


def parse_known(schema: type[T], command: str, argv: list[str], preset_part: str | None = None) -> tuple[T, list[str]]:
    """Also returns the flags that `schema` does not have."""
    return _parse(schema, command, argv, preset_part, return_unknown_args=True)


def _parse(schema: type, command: str, argv: list[str], preset_part: str | None, return_unknown_args: bool) -> Any:
    path, argv = _take("--config", argv)
    from_file = list(_as_flags(_read(Path(path)))) if path else []
    description = f"{schema.__doc__}\n\n--config FILE.yaml reads flags from a file, and --plugin FILE.py adds methods."
    (plugins_in_file, from_file), (plugins, argv) = _take("--plugin", from_file), _take("--plugin", argv)
    for plugin in filter(None, (plugins or plugins_in_file or "").split(",")):
        add_plugin(plugin)
    if preset_part:
        in_file, from_file = _take("--preset", from_file)
        name, argv = _take("--preset", argv)
        if name := name or in_file:
            require(name in PRESETS, f"--preset {name} is unknown. Choose from: {', '.join(PRESETS)}")
            preset = dict(PRESETS[name][preset_part])
            method, _ = _take("--rm.method", [*from_file, *argv])
            if "rm" in preset and method not in (None, preset["rm"]["method"]):
                del preset["rm"]  # A baseline shares the recipe, but not the options of the paper's own method.
            from_file = [*_as_flags(preset), *from_file]
        description += f" --preset {' or '.join(PRESETS)} starts from a paper's recipe."
    first_flag = next((index for index, word in enumerate(argv) if word.startswith("-")), len(argv))
    return tyro.cli(  # type: ignore[call-overload]
        schema,
        prog=f"purm {command}",
        description=description,
        args=[*argv[:first_flag], *from_file, *argv[first_flag:]],
        use_underscores=True,
        return_unknown_args=return_unknown_args,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def _take(flag: str, argv: list[str]) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser("purm", add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value")
    found, rest = parser.parse_known_args(argv)
    return found.value, rest


def _read(path: Path) -> Mapping[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read --config {path}: {error}") from None
    require(isinstance(settings, dict), f"--config {path} must map flags to values")
    return settings


def _as_flags(settings: Mapping[str, Any], prefix: str = "--") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict) and key != "options":
            yield from _as_flags(value, f"{prefix}{key}.")
        elif value is not None and value is not False:
            yield f"{prefix}{key}"
            if isinstance(value, dict):
                yield from (str(word) for item in value.items() for word in item)
            elif value is not True:
                yield from map(str, value if isinstance(value, list) else [value])
