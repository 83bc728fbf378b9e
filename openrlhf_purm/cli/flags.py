"""Parses a command's flags into its dataclass. The command line overrides a config file, which overrides a preset."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

import tyro
import yaml

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.plugins import add_plugin
from openrlhf_purm.reward.config import PenaltyConfig

PRESETS = yaml.safe_load((Path(__file__).parent / "presets.yaml").read_bytes())
_MAPPINGS = ("--rm.options", "--penalty.options", "--scale")
"""The flags whose value is a mapping. Any other mapping in a config file is a group of flags."""


def parse[T](schema: type[T], command: str, argv: list[str], preset_part: str | None = None) -> T:
    return _parse(schema, command, argv, preset_part, return_unknown_args=False)


def parse_known[T](
    schema: type[T], command: str, argv: list[str], preset_part: str | None = None
) -> tuple[T, list[str]]:
    """Like `parse`, but also returns the flags that `schema` does not define."""
    return _parse(schema, command, argv, preset_part, return_unknown_args=True)


def _parse(schema: type, command: str, argv: list[str], preset_part: str | None, return_unknown_args: bool) -> Any:
    paths, argv = _take("--config", argv)
    settings = {flag: value for path in paths for flag, value in _flatten(_read(Path(path)))}
    description = f"{schema.__doc__}\n\n--config FILE.yaml reads flags from a file, and --plugin FILE.py runs a plugin."
    plugins, argv = _take("--plugin", argv)
    in_file = _words(settings.pop("--plugin", []))
    for plugin in filter(None, ",".join(plugins or in_file).split(",")):
        add_plugin(plugin)
    if preset_part:
        names, argv = _take("--preset", argv)
        if name := [settings.pop("--preset", None), *names][-1]:
            require(name in list(PRESETS), f"--preset {name} is unknown. Choose from: {', '.join(PRESETS)}")
            preset = dict(PRESETS[name][preset_part])
            method = [settings.get("--rm.method"), *_take("--rm.method", argv)[0]][-1]
            if "rm" in preset and method not in (None, preset["rm"]["method"]):
                # A baseline method uses the paper's recipe, but not the options of the paper's method.
                del preset["rm"]
            settings = dict(_flatten(preset)) | settings
        description += f" --preset {' or '.join(PRESETS)} starts from a paper's recipe."
    from_file = [word for flag, value in settings.items() if value is not False for word in (flag, *_words(value))]
    first_flag = next((index for index, word in enumerate(argv) if word.startswith("-")), len(argv))
    words = [*argv[:first_flag], *from_file, *argv[first_flag:]]
    return tyro.cli(  # type: ignore[call-overload]
        schema,
        prog=f"purm {command}",
        description=description,
        args=_gather_options(words) if get_type_hints(schema).get("penalty") is PenaltyConfig else words,
        use_underscores=True,
        return_unknown_args=return_unknown_args,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName),
    )


def _gather_options(words: list[str]) -> list[str]:
    """Rewrites `--penalty.NAME VALUE` as an entry of --penalty.options, since each penalty defines its own options."""
    parser = argparse.ArgumentParser("purm", add_help=False, allow_abbrev=False)
    parser.add_argument("--penalty.options", dest="listed", nargs="*", action="extend", default=[])
    flags = {word.partition("=")[0] for word in words if word.startswith("--penalty.")}
    for flag in flags:
        if (name := flag.removeprefix("--penalty.").replace("-", "_")) not in {
            one.name for one in fields(PenaltyConfig)
        }:
            parser.add_argument(flag, dest=name)
    found, rest = parser.parse_known_args(words)
    options = vars(found).pop("listed") + [word for item in vars(found).items() for word in item]
    return rest + ["--penalty.options", *options] * bool(options)


def _take(flag: str, argv: list[str]) -> tuple[list[str], list[str]]:
    parser = argparse.ArgumentParser("purm", add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="values", action="append", default=[])
    found, rest = parser.parse_known_args(argv)
    return found.values, rest


def _read(path: Path) -> Mapping[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read --config {path}: {error}") from None
    require(isinstance(settings, dict), f"--config {path} must map flags to values")
    return settings


def _flatten(settings: Mapping[str, Any], prefix: str = "--") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and f"{prefix}{key}" not in _MAPPINGS:
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _words(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [str(word) for item in value.items() for word in item]
    return [] if value is True else list(map(str, value if isinstance(value, list) else [value]))
