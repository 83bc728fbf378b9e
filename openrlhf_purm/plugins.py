"""Loads the Python files that a user passes as plugins. A checkpoint can never cause one to be loaded."""

import os
import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from openrlhf_purm.errors import require

PLUGINS = "PURM_PLUGINS"
"""The environment variable that lists the plugin files. Ray's actors inherit it, so they load the same plugins."""


def add_plugin(path: str) -> None:
    require(Path(path).is_file(), f"--plugin {path} does not exist")
    os.environ[PLUGINS] = os.pathsep.join(filter(None, [os.environ.get(PLUGINS), str(Path(path).resolve())]))


def load_plugins() -> None:
    for path in filter(None, os.environ.get(PLUGINS, "").split(os.pathsep)):
        _load(path)


def load_attribute(path: str, name: str) -> Any:
    require(hasattr(_load(path), name), f"{path} must define `{name}`")
    return getattr(_load(path), name)


@cache
def _load(path: str) -> ModuleType:
    spec = spec_from_file_location(f"purm_plugin_{Path(path).stem}", path)
    require(spec and Path(path).is_file(), f"{path} is not a Python file")
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
